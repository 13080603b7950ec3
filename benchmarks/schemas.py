"""Check constrained replies against a folder of JSON Schemas, with jsonschema as the judge.

    python benchmarks/schemas.py MODEL SCHEMAS INSTANCES.json
    python benchmarks/schemas.py MODEL SCHEMAS INSTANCES.json --time

INSTANCES.json maps a schema's file name to a list of {"valid": bool, "data": value}. With --time, decoding under
each schema is compared with free decoding of as many tokens; run that on an idle machine.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

import jsonschema

import gemlet
from gemlet.grammar.values import schema_rule


def question(schema: dict[str, Any]) -> str:
    return f"An example of {str(schema.get('title') or schema.get('description') or 'a record')[:200]}, in JSON:\n"


def listings(node: Any) -> list[list[str]]:
    """The names in each `properties` of a schema."""
    if not isinstance(node, dict | list):
        return []
    own = [list(node["properties"])] if isinstance(node, dict) and isinstance(node.get("properties"), dict) else []
    return own + [names for child in (node.values() if isinstance(node, dict) else node) for names in listings(child)]


def in_order(value: Any, orders: list[list[str]]) -> Any:
    """Each object's keys follow the listing that is most like them, so that order alone rejects few instances."""
    if isinstance(value, list):
        return [in_order(item, orders) for item in value]
    if not isinstance(value, dict):
        return value
    order = max(orders, key=lambda names: (len(value.keys() & names), -len(names)), default=[])
    return {key: in_order(value[key], orders) for key in (*order, *value) if key in value}


def admits(model: gemlet.Model, schema: dict[str, Any], values: list[Any]) -> list[bool]:
    """Whether the grammar lets each value through, with its keys as given or in the schema's order."""
    assert model._grammars
    matcher, orders = model._grammars.compile(f"start: {schema_rule(schema)}", "The schema"), listings(schema)

    def passes(value: Any) -> bool:
        ids, own = model.tokenize(json.dumps(value, ensure_ascii=False)), matcher.deep_copy()
        return own.try_consume_tokens(ids) == len(ids) and own.is_accepting()

    return [passes(value) or passes(in_order(value, orders)) for value in values]


def check(model: gemlet.Model, schemas: dict[str, Any], instances: dict[str, Any], max_tokens: int) -> bool:
    verdicts = {True: [], False: []}
    for name, schema in schemas.items():
        cases = instances.get(name, [])
        for case, admitted in zip(cases, admits(model, schema, [case["data"] for case in cases]), strict=True):
            verdicts[case["valid"]].append(admitted)
            if admitted and not case["valid"]:
                print(f"{name}: an invalid instance got through")
    print(f"Admitted: {sum(verdicts[False])} of {len(verdicts[False])} invalid instances, ", end="")
    print(f"{sum(verdicts[True])} of {len(verdicts[True])} valid ones")

    streams = {
        name: model.generate_stream(question(schema), schema=schema, seed=0, max_tokens=max_tokens)
        for name, schema in schemas.items()
    }
    completed = wrong = 0
    for name, stream in streams.items():
        text = "".join(chunk.text for chunk in stream)
        if stream.reply.finish_reason == "stop":
            completed += 1
            judge = jsonschema.validators.validator_for(schemas[name])
            if error := next(
                judge(schemas[name], format_checker=judge.FORMAT_CHECKER).iter_errors(json.loads(text)), 0
            ):
                wrong += 1
                print(f"{name}: {error.message[:200]}")
    print(f"Replies: {completed} of {len(streams)} completed within {max_tokens} tokens, {wrong} of them invalid")
    return not wrong and not any(verdicts[False])


def compare_speed(model: gemlet.Model, schemas: dict[str, Any], max_tokens: int) -> bool:
    tokens, seconds = 0, [0.0, 0.0]
    for schema in schemas.values():
        held = model.generate(question(schema), schema=schema, seed=0, max_tokens=max_tokens)
        if (count := len(held.token_ids)) >= 16:
            free = model.generate(question(schema), seed=0, max_tokens=count, ignore_eos=True)
            tokens += count - 1
            for index, reply in enumerate((held, free)):
                seconds[index] += reply.timings.total_seconds - reply.timings.first_token_seconds
    print(f"{tokens} tokens: {tokens / seconds[0]:.1f} a second under a schema, {tokens / seconds[1]:.1f} free")
    return seconds[1] >= 0.9 * seconds[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("schemas", type=Path)
    parser.add_argument("instances", type=Path)
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--time", action="store_true")
    arguments = parser.parse_args()

    os.environ["GEMLET_AUTO_SHORTLIST"] = "off"  # a build in the background would disturb the timing
    model = gemlet.load(arguments.model, arguments.threads, cache=False, draft=False)
    paths, schemas = sorted(arguments.schemas.glob("*.json")), {}
    for path in paths:
        schema = json.loads(path.read_bytes())
        try:
            admits(model, schema, [])
            schemas[path.name] = schema
        except gemlet.GemletError as error:
            print(f"{path.name}: {error}")
    print(f"Accepted: {len(schemas)} of {len(paths)} schemas", flush=True)
    if arguments.time:
        return int(not compare_speed(model, schemas, arguments.max_tokens))
    sound = check(model, schemas, json.loads(arguments.instances.read_bytes()), arguments.max_tokens)
    return int(not sound or len(schemas) < 0.9 * len(paths))


if __name__ == "__main__":
    sys.exit(main())
