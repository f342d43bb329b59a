"""`replace` and `cached_property` behave on frozen dataclasses as the standard ones do."""

import dataclasses

import pytest

from mixtura._utils.records import cached_property, replace


@dataclasses.dataclass(frozen=True)
class Interval:
    start: int
    stop: int = 10

    @cached_property
    def length(self):
        return self.stop - self.start


def test_cached_property_stores_value_in_instance():
    interval = Interval(2)

    assert interval.length == 8
    assert vars(interval)["length"] == 8


def test_replace_copies_fields_without_cached_properties():
    original = Interval(2)
    assert original.length == 8

    actual = replace(original, start=5)

    assert actual == dataclasses.replace(original, start=5)
    assert actual.length == 5
    assert original == Interval(2)


@pytest.mark.parametrize("name", ["step", "length"])
def test_replace_rejects_unknown_field(name):
    with pytest.raises(TypeError, match=f"Interval.*'{name}'"):
        replace(Interval(2), **{name: 1})
