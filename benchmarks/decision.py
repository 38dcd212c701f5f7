"""Whether a run's accuracies are those of a plain transformers loop, and what a decision costs beside vLLM.

python benchmarks/decision.py --run snips/packed-fp8-dynamic --dense snips/dense \\
    --train train.jsonl --test test.jsonl

The run is one of benchmarks/tasks.py. The timing is of whole processes, and the fastest of --rounds counts:
`maskllm eval` on the packed export, and bare vLLM writing both models' replies with the settings that we give
it. --stock adds vLLM with its own settings, which compiles; only its cache is sized as ours is. The timed
prompts are those of --train behind a new first word, since `eval` refuses what was learned.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import torch
from labelled_tasks import GPU, load, matches, prompt_ids, read_chats, replies, write_chats
from shapes import HARDWARE
from transformers import AutoTokenizer

from maskllm.config.engine import EngineOptions
from maskllm.evaluation.for_eval import REPLY_TOKENS
from maskllm.inference.vllm_engine import _ENVIRONMENT, batch_settings
from maskllm.inference.vllm_settings import vllm_arguments
from maskllm.io.tables import table
from maskllm.report.run import RunReport

# It imports only what vLLM needs. The engines run in this process, as ours do, which starts them sooner.
BARE = """
import json, sys, time, vllm
job, seconds = json.load(sys.stdin), 0
for arguments in job["engines"]:
    engine, start = vllm.LLM(**arguments), time.perf_counter()
    settings = vllm.SamplingParams(temperature=0, max_tokens=job["reply_tokens"])
    engine.generate([{"prompt_token_ids": ids} for ids in job["prompts"]], settings, use_tqdm=False)
    seconds += time.perf_counter() - start
    engine.llm_engine.engine_core.shutdown()
print(seconds)
"""


def accuracies(args):
    """A run judges each prompt of its test file once, and none that it learned from."""
    seen = {str(chat[:-1]) for chat in read_chats(args.train)}
    distinct = {str(chat[:-1]): chat for chat in reversed(read_chats(args.test))}
    chats = [chat for ask, chat in distinct.items() if ask not in seen]
    labels, decision = [chat[-1]["content"] for chat in chats], RunReport.load(args.run).decision
    rows = []
    for name, folder in (("dense", args.dense), ("sparse", args.run / "packed")):
        plain, reported = 100 * fmean(matches(replies(*load(folder), chats), labels)), getattr(decision, name)
        rows.append([name, reported, plain, reported - plain])
    print(f"The run judged {decision.examples:,} examples, and the plain loop {len(chats):,}.")
    print(table(["Accuracy", "The run's report", "Plain transformers", "Difference"], rows), flush=True)


def bare_job(models, chats, stock):
    prompts = prompt_ids(AutoTokenizer.from_pretrained(models[0]), chats)
    context = max(map(len, prompts)) + REPLY_TOKENS
    engines = [vllm_arguments(EngineOptions(model=model), context, on_cpu=not GPU) for model in models]
    for engine in engines if GPU else ():
        options = EngineOptions(model=engine["model"])
        engine |= batch_settings(options, context, len(prompts), *torch.cuda.mem_get_info())
        for name in ("compilation_config", "kernel_config") * stock:
            engine.pop(name, None)
    return json.dumps({"engines": engines, "prompts": prompts, "reply_tokens": REPLY_TOKENS})


def timed(*arguments, given=""):
    """The seconds of a Python process, and what it prints."""
    command, start = [sys.executable, *arguments], time.perf_counter()
    done = subprocess.run(command, input=given, text=True, stdout=subprocess.PIPE, check=True)
    return time.perf_counter() - start, json.loads(done.stdout)


def speed(args):
    distinct = {chat[-2]["content"]: chat[-1] for chat in read_chats(args.train)}
    chats = [[{"role": "user", "content": f"Request: {ask}"}, answer] for ask, answer in distinct.items()]
    chats, models = chats[: args.prompts], [args.dense, str(args.run / "packed")]
    os.environ.update(_ENVIRONMENT)
    torch.cuda.empty_cache()
    peers = {"Bare vLLM, with our settings": False} | (
        {"Bare vLLM, with its own": True} if args.stock else {}
    )
    jobs, seconds = {name: bare_job(models, chats, stock) for name, stock in peers.items()}, defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--reference", models[0], "--model", models[1], "--engine", "vllm", "--private-out", folder]
        flags += ["--prompts", write_chats(Path(folder, "prompts.jsonl"), chats), "--json"]
        for _ in range(args.rounds):
            ours, result = timed("-m", "ray_jobs", "eval", *flags)
            seconds["maskllm eval"].append((ours, None))
            for name, job in jobs.items():
                seconds[name].append(timed("-c", BARE, given=job))
            print(dict(seconds), file=sys.stderr, flush=True)
    decision, ours = result["decision"], min(seconds["maskllm eval"])[0]
    print(f"\n{decision['examples']:,} prompts, decided as {decision['outcome']}. {HARDWARE}")
    rows = [[name, *min(rounds), ours / min(rounds)[0]] for name, rounds in seconds.items()]
    print(table(["", "Seconds", "Of that, writing replies", "maskllm eval over it"], rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--run", required=True, type=Path)
    parser.add_argument("--dense", required=True)
    parser.add_argument("--train", required=True)
    parser.add_argument("--test", help="the run's test file; without it, accuracies are not compared")
    parser.add_argument("--prompts", type=int, default=3000, help="how many to time; 0 skips the timing")
    parser.add_argument("--rounds", type=int, default=2, help="the first one fills the compiler caches")
    parser.add_argument("--stock", action="store_true", help="time vLLM with its own settings too")
    args = parser.parse_args()
    if args.test:
        accuracies(args)
    if args.prompts:
        speed(args)


if __name__ == "__main__":
    main()
