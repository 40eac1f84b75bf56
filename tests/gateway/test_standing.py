"""Holds, when more than one person gives them."""

import pytest

from coldaisle.base.errors import InputError, RunError
from coldaisle.gateway.standing import Author, Standing

ANA, BEN = Author("ana", "", "work on ahu-2"), Author("ben", "", "a new floor tile")


def resumed(standing, who, hold_id=None):
    return standing.without(standing.hold_to_end(who, hold_id))


def test_anyone_may_end_the_only_hold():
    held = Standing().with_hold(1, ANA)
    assert resumed(held, "ben") == resumed(Standing(), "ben") == Standing()


def test_each_of_two_holds_is_shown_and_ends_only_by_its_owner_or_its_id():
    held = Standing().with_hold(1, ANA).with_hold(2, BEN)
    assert [hold["who"] for hold in held.view()["holds"]] == ["ana", "ben"]
    assert held.view()["hold"]["who"] == "ana"
    with pytest.raises(RunError, match=r"name the hold.*ana: work on ahu-2.*ben: a new"):
        resumed(held, "cy")
    (left,) = (rest := resumed(held, "ana")).holds
    with pytest.raises(RunError, match="name the hold"):
        resumed(rest, "ana")
    assert resumed(rest, "ben") == resumed(rest, "cy", left.id) == Standing()


def test_two_people_with_one_name_must_say_which():
    held = Standing().with_hold(1, ANA).with_hold(2, ANA)
    with pytest.raises(RunError, match="name the hold"):
        resumed(held, "ana")


def test_the_id_of_a_hold_that_has_ended_does_not_end_a_later_one():
    (first,) = Standing().with_hold(1, ANA).holds
    with pytest.raises(RunError, match="that hold has ended"):
        resumed(Standing().with_hold(2, ANA), "ana", first.id)


def test_holds_are_limited():
    held = Standing()
    with pytest.raises(RunError, match="100 holds"):
        for n in range(101):
            held = held.with_hold(n, Author("ana", "", str(n)))


def test_holds_of_a_part_stand_apart_from_each_other_and_from_the_sites():
    held = Standing().with_hold(1, BEN).with_part_hold(2, ANA, "units.a", None)
    held = held.with_part_hold(3, BEN, "units.a", 60)
    assert resumed(held, "ben").part_holds == held.part_holds
    rest = held.without(held.hold_to_end("ana", None, "units.a"))
    assert rest.holds == held.holds and "by" in rest.still_held("units.a")[0]
    with pytest.raises(RunError, match="name the hold"):
        rest.hold_to_end("ana", None, "units.a")
    with pytest.raises(InputError, match=r"'units\.b' is not held"):
        rest.hold_to_end("ana", None, "units.b")
    with pytest.raises(InputError, match="must lie ahead"):
        rest.with_part_hold(100, ANA, "units.b", 99)
    assert Standing.from_entry(held.to_entry()) == held


def test_what_version_2_stored_opens_whole():
    hold = {"since_s": 1, "who": "ana", "why": "", "id": "a1", "everything": True, "shared": False}
    standing = Standing.from_entry({"version": 2, "holds": [hold], "trips": ["zones.a.leak"]})
    assert standing.gives_everything and standing.trips and not standing.part_holds
