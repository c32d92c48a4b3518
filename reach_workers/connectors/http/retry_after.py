"""The Retry-After header, which holds seconds or a date."""

import re
import time
from email.utils import mktime_tz, parsedate_tz

_MAX_SECONDS = 3600


def seconds_in(header: str) -> float | None:
    try:
        date = None if re.fullmatch(r"[\d.]+", header) else parsedate_tz(header)
        seconds = mktime_tz(date) - time.time() if date else float(header)
    except (ValueError, OverflowError):
        return None
    return min(max(0.0, seconds), _MAX_SECONDS)
