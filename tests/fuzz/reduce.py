"""Cuts a failing case down. Each try compiles, so this needs far fewer of them than shrinking the draws."""

import re

from fuzz.oracle import check_case


def failure_of(case, device, check=check_case):
    try:
        check(case, device)
    except Exception as error:  # noqa: BLE001 - a crash is a finding too
        return error
    return None


def smallest(case, error, device, check=check_case):
    """A case that fails in the same way, with its error."""
    while True:
        for simpler in _simpler(case):
            found = failure_of(simpler, device, check)
            if found and _kind(found) == _kind(error):
                case, error = simpler, found
                break
        else:
            return case, error


def _kind(error):
    return type(error), type(error.__cause__)


def _without(items, at):
    return items[:at] + items[at + 1 :]


def _simpler(case):
    for at in range(len(case.calls)) if len(case.calls) > 1 else ():
        yield case._replace(calls=_without(case.calls, at))
    for at, statement in reversed(list(enumerate(case.statements))):
        rest = _without(case.statements, at)
        if not any(re.search(rf"\b{statement.target}\b", other.code) for other in rest):
            used = re.findall(r"\bv\d+", statement.code)
            results = dict.fromkeys(name for name in case.results if name != statement.target)
            yield case._replace(statements=rest, results=tuple(results))
            yield case._replace(statements=rest, results=tuple(results | dict.fromkeys(used)))
    for at in range(len(case.results)):
        yield case._replace(results=_without(case.results, at))
    plain = [
        case._replace(options=()),
        case._replace(schedule=0),
        case._replace(calls=tuple(call._replace(layouts=("C",) * 3) for call in case.calls)),
        case._replace(calls=tuple(call._replace(fill="normal") for call in case.calls)),
    ]
    yield from (each for each in plain if each != case)
