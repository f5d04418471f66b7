from fedsieve_server.ledger import Ledger, Traffic, byte_totals


def test_a_broadcast_is_booked_in_its_own_round_and_totals_end_up_the_meters():
    ledger = Ledger()
    first = ledger.book({"a": Traffic(up=130, down=1050, payload_up=100, model_down=1000)}, {"a": 200})
    assert first["a"] == {
        "payload_up": 100,
        "overhead_up": 30,
        "payload_down": 200,
        "model_down": 1000,
        "overhead_down": 50,
    }
    # The step has been handed to gRPC, but the kernel has not seen it acknowledged.
    second = ledger.book({"a": Traffic(260, 1060, 200, 200, 1000)}, {"a": 200})
    assert min(second["a"].values()) == 0
    closing = ledger.settle({"a": Traffic(270, 1490, 200, 400, 1000)})
    total = byte_totals([first["a"], second["a"], closing["a"]], dense=0)
    assert (total["up"], total["down"], total["payload_down"]) == (270, 1490, 400)


def test_a_promise_that_was_never_kept_is_taken_back():
    ledger = Ledger()
    meter = {"a": Traffic(up=10, down=10)}
    assert ledger.book(meter, {"a": 200})["a"]["payload_down"] == 200
    assert ledger.book(meter, {}) == {}
    assert ledger.settle(meter)["a"]["payload_down"] == -200
