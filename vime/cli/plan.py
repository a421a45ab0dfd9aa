"""`vime plan`."""

import argparse
import json
import shlex
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

from vime.cli.common import add_overrides, counted
from vime.cli.findings import print_findings
from vime.spec import InputError
from vime.spec.lint import lint
from vime.spec.loading.loader import Spec
from vime.spec.models.hardware import GIB
from vime.spec.planning.memory import gib
from vime.spec.planning.plan import can_plan, plan
from vime.spec.planning.suggest import suggest

Plan = dict[str, Any]

_BAR = 30
_NODES_SHOWN = 16


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", metavar="SPEC")
    parser.add_argument("--suggest", action="store_true", help="list layouts that pass every rule and fit")
    parser.add_argument("--format", choices=["text", "json"], default="text")
    add_overrides(parser)


def run(args: argparse.Namespace) -> int:
    report = lint([args.spec], args.overrides)
    print_findings(report.findings, args.overrides, sys.stderr)
    if not report.specs or not ((has_plan := can_plan(report.specs[0].job)) or args.suggest):
        raise InputError("there is no plan, because of the errors above")
    spec = report.specs[0]
    if args.suggest and not spec.job.trains:
        raise InputError("--suggest lays out a trainer, and with train.steps: 0 there is none; leave it out")
    result: Plan = plan(spec.job) if has_plan else {"name": spec.job.name}
    if args.suggest:
        result["suggestions"] = [_suggestion(found.overrides, plan(found.job)) for found in suggest(spec)]
    if args.format == "json":
        print(json.dumps(result, indent=2))
    else:
        training = (_algorithm, _batch) if spec.job.trains else ()
        episode = (_episode,) if spec.job.rollout.has_conversations else ()
        parts = (_summary, _devices, _memory, _data, *episode, *training, _ports)
        blocks = [part(result) for part in parts if has_plan]
        blocks += [_suggestions(result, spec)] if args.suggest else []
        print("\n\n".join("\n".join(block) for block in blocks))
    return int(report.has_errors)


def _suggestion(overrides: list[str], planned: Plan) -> Plan:
    flags = " ".join(f"--set {override}" for override in overrides)
    return {"set": overrides, "flags": flags, **{key: planned[key] for key in ("trainer", "engines", "memory")}}


def _roles(result: Plan) -> Iterator[str]:
    trainer, engines = result["trainer"], result["engines"]
    degrees = trainer["parallel"]
    dense = [f"{name} {degrees[name]}" for name in ("tensor", "pipeline", "context") if degrees[name] > 1]
    split = " x ".join([*dense, f"data {degrees['data']}"])
    split += "".join(f"; {name} {degrees[name]}" for name in ("expert", "expert_tensor") if degrees[name] > 1)
    if degrees["pipeline"] > 1 and trainer["stage_layers"]:
        split += f"; layers {'+'.join(map(str, trainer['stage_layers']))}"
    if trainer["fused_kernels"]:
        split += "; fused kernels"
    role = f"{trainer['backend']} on {counted(trainer['devices'], 'device')}: {split}"
    yield f"trainer  {role if trainer['devices'] else 'none, since train.steps is 0'}"
    yield f"engines  {_engines(engines)}"


def _engines(engines: Plan) -> str:
    degrees, cached = engines["parallel"], engines["cached_sequences"]
    text = f"{engines['count']} x {engines['backend']} on {counted(engines['devices_per_engine'], 'device')}"
    if engines["nodes_per_engine"] > 1:
        text += f" of {engines['nodes_per_engine']} nodes"
    if degrees["data"] > 1:
        text += f": tensor {degrees['tensor']} x data {degrees['data']}"
    each = "each rank" if degrees["data"] > 1 else "each"
    return text if cached is None else f"{text}, {each} with a cache for {counted(cached, 'full context')}"


def _summary(result: Plan) -> Iterator[str]:
    size = f", {result['parameters']:,} parameters" if result["parameters"] else ""
    nodes = counted(len(result["nodes"]), f"{result['hardware']} node")
    yield f"{result['name']}: {result['placement']} on {nodes}{size}"
    yield from (f"  {line}" for line in _roles(result))
    if (lora := result["trainer"]["lora"]) and result["trainer"]["devices"]:
        targets = f" on {', '.join(lora['targets'])}" if lora["targets"] else ""
        count = lora["parameters"]
        trained = f": {count:,} trained parameters ({count / result['parameters']:.1%})" if count else ""
        yield f"  LoRA     rank {lora['rank']}, alpha {lora['alpha']:g}{targets}{trained}"


def _devices(result: Plan) -> Iterator[str]:
    yield "Devices (T: trainer rank, E: engine, .: idle)"
    nodes = result["nodes"]
    shown = nodes if len(nodes) <= _NODES_SHOWN else nodes[: _NODES_SHOWN // 2] + nodes[-_NODES_SHOWN // 2 :]
    cell = len(str(max(result["trainer"]["devices"], result["engines"]["count"]) - 1)) + 2
    labels = [" ".join(filter(None, [node["name"], node["address"]])) for node in shown]
    width, heading = max(map(len, labels)), None
    for index, (label, node) in enumerate(zip(labels, shown, strict=True)):
        if index == _NODES_SHOWN // 2 and shown is not nodes:
            yield f"  ... {len(nodes) - _NODES_SHOWN:,} more nodes; --format json lists them"
        ids = [str(device["id"]) for device in node["devices"]]
        rows = [("", ids)] if ids != heading else []
        heading = ids
        ranks = [_role("T", device["trainer_rank"]) for device in node["devices"]]
        engines = [_role("E", device["engine"]) for device in node["devices"]]
        if result["placement"] == "colocated" and result["trainer"]["devices"]:
            rows += [(label, ranks), ("", engines)]
        else:
            rows.append((label, [max(pair) for pair in zip(ranks, engines, strict=True)]))
        yield from (f"  {name:{width}} " + "".join(f" {text:>{cell}}" for text in row) for name, row in rows)


def _role(letter: str, number: int | None) -> str:
    return "." if number is None else f"{letter}{number}"


def _memory(result: Plan) -> Iterator[str]:
    if not result["memory"]:
        yield "Memory is not estimated: set model.architecture to a preset or a config.json"
        return
    yield "Memory in GiB, estimated for the fullest device and host"
    for phase in result["memory"]:
        total, capacity = phase["total"], phase["capacity"]
        if capacity:
            bar = "#" * min(round(_BAR * total / capacity), _BAR)
            verdict = f"of {capacity / GIB:,.1f}{'  DOES NOT FIT' * (total > capacity)}"
            yield f"  {phase['phase']:9}[{bar:.<{_BAR}}] {total / GIB:,.1f} {verdict}"
        else:
            yield f"  {phase['phase']:9}{total / GIB:,.1f}"
        yield " " * 11 + ", ".join(f"{part} {size / GIB:,.1f}" for part, size in phase["parts"].items())


def _data(result: Plan) -> Iterator[str]:
    yield "Data and rewards"
    for rows in result["data"]:
        share = f"{rows['share']:.0%} of the prompts, " if rows["share"] else ""
        yield f"  {rows['key']}: {share}{counted(rows['samples_per_prompt'], 'sample')} a prompt; {rows['reward']}"


def _algorithm(result: Plan) -> Iterator[str]:
    algorithm = result["algorithm"]
    advantage, loss = (_choice(algorithm[name]) for name in ("advantage", "policy_loss"))
    average = {"sample": "by sample", "token": "by token", "constant": "over a constant length"}
    yield f"Algorithm: {algorithm['name']}"
    yield f"  {advantage} advantages; {loss} loss, averaged {average[algorithm['loss_average']]}"
    if ratios := algorithm["clip_range"]:
        dual = f", with a dual clip at {algorithm['dual_clip']:g}" if algorithm["dual_clip"] else ""
        idle = "; with one update a step it is always 1" if result["batch"]["updates_per_step"] == 1 else ""
        yield f"  the ratio is clipped at {ratios[0]:g} and {ratios[1]:g}{dual}{idle}"
    if gate := algorithm.get("sapo"):
        yield f"  the gate's temperatures are {gate['tau_pos']:g} and {gate['tau_neg']:g}"
    if algorithm["kl_loss_coef"]:
        yield f"  a KL term of {algorithm['kl_loss_coef']:g} x {algorithm['kl_type']}"
    if algorithm["entropy_coef"]:
        yield f"  an entropy bonus of {algorithm['entropy_coef']:g}"
    if correction := algorithm["correction"]:
        verb = "truncated to" if correction["mode"] == "truncate" else "masked outside"
        limits = f"[{correction['low']:g}, {correction['high']:g}]"
        yield f"  an importance weight for each {correction['level']}, {verb} {limits}"
    overlong, limit = algorithm["overlong"], result["batch"]["max_response_tokens"]
    if overlong and overlong["penalty"]:
        start = max(limit - overlong["buffer_tokens"], 0)
        yield f"  a length penalty that grows to {overlong['penalty']:g}, from {start:,} to {limit:,} tokens"
    if overlong and overlong["mask"]:
        yield "  truncated responses are left out of the loss"


def _choice(value: str | dict[str, str]) -> str:
    return value if isinstance(value, str) else f"{value['function']}'s"


def _episode(result: Plan) -> Iterator[str]:
    episode, batch = result["episode"], result["batch"]
    yield "Each episode"
    if agent := episode.get("agent"):
        failure = "ends the job" if agent["on_error"] == "fail" else f"scores {agent['on_error']:g}"
        yield f"  the agent {agent.get('function') or shlex.join(agent['command'])}"
        yield f"  up to {agent['processes']:,} at once, each in a process on the head"
        yield f"  up to {agent['timeout']:g} s besides its waits for the model; a failure {failure}"
    else:
        yield f"  up to {counted(episode['max_turns'], 'turn')}, with the tools {', '.join(episode['tools'])}"
    yield f"  up to {batch['max_response_tokens']:,} tokens a reply, and {batch['max_sample_tokens']:,} a conversation"


def _batch(result: Plan) -> Iterator[str]:
    batch = result["batch"]
    prompts, updates = (counted(batch["prompts_per_step"], "prompt"), counted(batch["updates_per_step"], "update"))
    samples = f"{prompts} x {batch['samples_per_prompt']:,} = {batch['samples_per_step']:,} samples"
    longest, budget = batch["max_sample_tokens"], batch["micro_batch_tokens"]
    yield "Each step"
    yield f"  {samples}, in {updates} of {batch['samples_per_update']:,}"
    yield f"  up to {longest:,} tokens a sample, and {budget:,} a micro-batch"
    if sampling := result["algorithm"]["dynamic_sampling"]:
        most, kept = batch["max_prompts_per_step"], sampling.get("function")
        drawn = f"{counted(most, 'prompt')} ({counted(most * batch['samples_per_prompt'], 'sample')})"
        yield f"  up to {drawn} are drawn, to find groups {f'that {kept} keeps' if kept else 'whose rewards differ'}"
        if batch["epochs"]:
            yield "  train.epochs counts the rows drawn, so the number of steps is not known beforehand"
    if batch["overlap"]:
        yield f"  generation runs up to {counted(batch['overlap'], 'step')} ahead of training"
    if cache := result["engines"]["cache"]:
        demand = f"up to {cache['needed_tokens']:,} tokens for {counted(cache['num_samples'], 'sample')} at once"
        holder = "an engine's data-parallel rank" if result["engines"]["parallel"]["data"] > 1 else "an engine"
        yield f"  {demand} in {holder}, whose cache holds {cache['tokens']:,}"
        if cache["better_fraction"]:
            yield f"  memory is left unused: raise rollout.memory_fraction to {cache['better_fraction']}"


def _ports(result: Plan) -> Iterator[str]:
    yield "Ports"
    ports = ", ".join(f"{name}={port}" for name, port in result["ports"].items())
    lines = textwrap.wrap(ports, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
    yield from (line.replace("=", " ") for line in lines)


def _suggestions(result: Plan, spec: Spec) -> Iterator[str]:
    if not spec.job.model.shape:
        yield "No layout can be suggested: set model.architecture to a preset or a config.json"
    elif not result["suggestions"]:
        yield "No layout was found. Fix any error above that is not about the layout. Otherwise the trainer needs more"
        yield "nodes, or the engines need more nodes or a shorter context."
    else:
        yield "Layouts that pass every rule and fit, the least split first"
    for number, found in enumerate(result["suggestions"], 1):
        trainer, engines = _roles(found)
        yield f"\n  {number}. {trainer}; {gib(found['memory'][0]['total'])} each"
        yield f"     {engines}"
        yield f"     {found['flags'] or '(the spec as it is)'}"
