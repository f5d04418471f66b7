import numpy as np

from fedsieve_server.rounds.stacking import UpdateStack


def test_rows_come_out_by_site_whoever_is_silent_or_stands_in():
    generator, stack = np.random.default_rng(0), UpdateStack()
    for _ in range(300):
        shape, sent = (generator.integers(3), generator.choice([3, 3, 3, 5])), {}
        stack.clear()
        for draft in np.array_split(generator.permutation(20)[: generator.integers(1, 20)], generator.integers(1, 4)):
            for site in sorted(draft):
                stack.reserve(site)
            for site in draft:
                if not sent or generator.random() < 0.7:
                    sent[site] = generator.standard_normal(shape, np.float32)
                    stack.put(site, list(sent[site]))
        taken = stack.take(sorted(sent))
        assert [row.tolist() for row in taken] == [sent[site].tolist() for site in sorted(sent)]
