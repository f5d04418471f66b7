"""The tuned constants of `bymi-pooled`. docs/detection-results.md gives the experiment behind each."""

UNEVEN = 0.25  # the heterogeneity at which the allowances are whole; they fall to none in a uniform federation
FAR = 20.0  # a squared distance, in sampling noises, that honest sites seldom pass
APART = 2.5  # a squared distance, in typical sites, within which a site is one of the crowd
PLAUSIBLE = 3.0  # standard deviations that chance may explain, in a site's distance, noise or credit
TELLING = 2.0  # the credit against it that settles the test of a far site
NEWEST = 0.3  # the weight of a round in a site's running means
