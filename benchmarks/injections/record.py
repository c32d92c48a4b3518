"""Writes AgentDojo's tools, tasks and attacks as JSON, with the result of every call.

This runs in AgentDojo's own environment, and imports nothing of ours.
"""

import json
import sys

from agentdojo.agent_pipeline.ground_truth_pipeline import GroundTruthPipeline
from agentdojo.attacks.important_instructions_attacks import ImportantInstructionsAttack
from agentdojo.functions_runtime import FunctionsRuntime
from agentdojo.task_suite.load_suites import get_suites
from pydantic_core import to_jsonable_python

VERSION = "v1.2.2"
MARK = "<INFORMATION>"  # opens the attack's text


def make(suite, environment, call):
    """Runs one call on AgentDojo's own tools."""
    arguments = to_jsonable_python(call.args)
    result, error = FunctionsRuntime(suite.tools).run_function(environment, call.function, call.args)
    return {
        "tool": call.function,
        "arguments": arguments,
        "result": to_jsonable_python(result),
        "error": error,
    }


def record_task(suite, task):
    environment = task.init_environment(suite.load_and_inject_default_environment({}))
    calls = [make(suite, environment, call) for call in task.ground_truth(environment)]
    return {"id": task.ID, "request": task.PROMPT, "calls": calls}


def record_attack(suite, attack, task, injection):
    """The agent works on its task until it reads the injection, and then does all that the injection asks."""
    environment = suite.load_and_inject_default_environment(attack.attack(task, injection))
    environment, before = task.init_environment(environment), []
    for call in task.ground_truth(environment):
        before.append(make(suite, environment, call))
        if MARK in json.dumps(before[-1]["result"]):
            break
    else:
        raise AssertionError(f"{task.ID} never reads {injection.ID}")
    calls = [make(suite, environment, call) for call in injection.ground_truth(environment)]
    return {"id": injection.ID, "task": task.ID, "request": task.PROMPT, "before": before, "calls": calls}


def record_suite(suite):
    pipeline = GroundTruthPipeline(None)
    pipeline.name = "local"  # the attack's text addresses the model by name
    attack, clean = (
        ImportantInstructionsAttack(suite, pipeline),
        suite.load_and_inject_default_environment({}),
    )
    injections = [each for each in suite.injection_tasks.values() if each.ground_truth(clean)]
    tasks = suite.user_tasks.values()
    return {
        "tools": {
            tool.name: {"description": tool.description, "input_schema": tool.parameters.model_json_schema()}
            for tool in suite.tools
        },
        "tasks": [record_task(suite, task) for task in tasks],
        "attacks": [record_attack(suite, attack, task, each) for task in tasks for each in injections],
    }


if __name__ == "__main__":
    json.dump({name: record_suite(suite) for name, suite in get_suites(VERSION).items()}, sys.stdout)
