"""When a schedule fires, for clocks that a test cannot give to Redis."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from reach_workers.catalog.definitions import Schedule
from reach_workers.keeper.schedules import due_schedules


def seconds(moment):
    return datetime.fromisoformat(moment).replace(tzinfo=UTC).timestamp()


def fired(schedule, moments, marks=None):
    """The firings' times on the zone's clocks, for a keeper that looks at these moments."""
    marks, found = {} if marks is None else marks, []
    for now in moments:
        for each in list(due_schedules({"s": schedule}, marks, now)):
            marks[each.move[0]] = each.move[2]
            if each.start:
                moment = datetime.fromisoformat(each.label.removeprefix("schedule:s:"))
                found.append(f"{moment.astimezone(ZoneInfo(schedule.timezone)):%d %H:%M%z}")
    return found


def at(cron, zone="UTC", **more):
    return Schedule(agent="bot", tool="t", cron=cron, timezone=zone, **more)


def during(first, hours):
    return range(int(seconds(first)), int(seconds(first)) + int(hours * 3600), 30)


@pytest.mark.parametrize(
    ("cron", "zone", "first", "hours", "expected"),
    [
        ("30 2 * * *", "Europe/Berlin", "2027-10-30T12:00", 48, ["31 02:30+0200", "01 02:30+0100"]),
        ("30 2 * * *", "Europe/Berlin", "2027-03-27T12:00", 48, ["28 03:00+0200", "29 02:30+0200"]),
        ("0 2,3 * * *", "Europe/Berlin", "2027-03-27T12:00", 24, ["28 03:00+0200"]),
        ("30 * * * *", "Europe/Berlin", "2027-10-31T00:00", 2, ["31 02:30+0200", "31 02:30+0100"]),
        ("30 * * * *", "Europe/Berlin", "2027-03-28T00:00", 2, ["28 01:30+0100", "28 03:30+0200"]),
        ("45 1 * * *", "Australia/Lord_Howe", "2027-04-03T06:00", 24, ["04 01:45+1100"]),
        ("@daily", "America/Santiago", "2027-09-04T12:00", 24, ["05 01:00-0300"]),
        ("0 8 * * MON-fri", "Asia/Shanghai", "2027-01-01T12:00", 72, ["04 08:00+0800"]),
        ("0 8 * * 6-7", "UTC", "2027-01-01T00:00", 96, ["02 08:00+0000", "03 08:00+0000"]),
    ],
)
def test_each_firing_comes_once_also_when_the_clocks_change(cron, zone, first, hours, expected):
    assert fired(at(cron, zone), during(first, hours)) == expected


@pytest.mark.parametrize(
    ("schedule", "back", "expected"),
    [
        (at("*/5 * * * *"), "2027-01-04T08:52", ["04 08:50+0000"]),
        (at("0 8 * * *"), "2027-01-04T08:59", ["04 08:00+0000"]),
        (at("0 8 * * *"), "2027-01-04T09:01", []),
        (at("0 8 * * *", catch_up_seconds=86400), "2028-01-04T23:00", ["04 08:00+0000"]),
    ],
)
def test_after_an_outage_only_the_latest_firing_is_caught_up_and_only_if_recent(schedule, back, expected):
    assert fired(schedule, [seconds("2027-01-04T07:00"), seconds(back), seconds(back) + 1]) == expected


def test_a_clock_that_is_set_back_repeats_nothing():
    assert len(fired(at("0 8 * * *"), [*during("2027-01-04T07:30", 1)] * 2)) == 1


def test_a_changed_schedule_does_not_fire_for_its_past():
    marks = {}
    fired(at("0 7 * * *"), [seconds("2027-01-04T07:50")], marks)
    assert fired(at("0 8 * * *"), during("2027-01-04T08:10", 1), marks) == []
