"""Why a model's reply ended. No call may run from one that ended early: an amount of 125 may read as 1."""

# The three providers' own words, and those of servers that speak OpenAI's format.
_FINISHED = {"stop", "tool_calls", "function_call", "end_turn", "tool_use", "stop_sequence", "completed"}
_FINISHED |= {"eos", "eos_token"}
_OUT_OF_ROOM = {"length", "model_length", "max_tokens", "model_context_window_exceeded"}


def is_finished(ending: str) -> bool:
    return ending.lower() in _FINISHED


def is_out_of_room(ending: str) -> bool:
    return ending.lower() in _OUT_OF_ROOM
