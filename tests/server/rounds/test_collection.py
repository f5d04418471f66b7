import numpy as np

from fedsieve_server.rounds.collection import UpdateStack


def test_rows_come_out_in_order_whoever_is_silent_or_stands_in():
    generator, stack = np.random.default_rng(0), UpdateStack()
    for _ in range(300):
        shape, sent = (generator.integers(3), generator.choice([3, 3, 3, 5])), {}
        asked = generator.permutation(list("abcdefghijklmnopqrst"))[: generator.integers(1, 20)]
        stack.clear()
        for draft in np.array_split(asked, generator.integers(1, 4)):
            for name in sorted(draft):
                stack.reserve(name)
            for name in draft:
                if not sent or generator.random() < 0.7:
                    sent[name] = generator.standard_normal(shape, np.float32)
                    stack.put(name, list(sent[name]))
        taken = stack.take(sorted(sent))
        assert [row.tolist() for row in taken] == [sent[name].tolist() for name in sorted(sent)]
