import pytest

from coldaisle.safety.handback import Claim, HandBack, Write, approve_hand_back

MOVING = Claim(found=200, ours=210).writing(Write(before=210, raw=240, rounding=5))


@pytest.mark.parametrize(
    ("claim", "cell", "approved"),
    [
        (Claim(200, ours=210), 210, HandBack(200)),
        (Claim(200, ours=210), 200, None),
        (Claim(200, ours=210), 205, None),
        (Claim(200, ours=210, late=240), 240, HandBack(200)),
        (MOVING, 210, HandBack(200)),
        (MOVING, 230, HandBack(200)),
        (MOVING, 245, HandBack(200)),
        (MOVING, 200, HandBack(200)),
        (MOVING, 246, None),
        (MOVING, 205, None),
        (MOVING.writing(Write(before=210, raw=180, rounding=5)), 240, HandBack(200)),
        (Claim(None, ours=22.0), 19.0, HandBack(None)),
        (Claim(None, ours=22.0), None, None),
    ],
)
def test_only_our_own_value_is_replaced_and_only_by_the_one_found(claim, cell, approved):
    assert approve_hand_back(claim, cell) == approved


def test_an_empty_slot_is_never_ours():
    assert not Claim(None).is_ours(None)
