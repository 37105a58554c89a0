"""`stepwell chat`: talk to a run, one of its kept checkpoints, or a model folder."""

import contextlib
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from executor import UsageError, require
from executor.api import Store
from executor.cli import flags
from posttrain import Sampling
from stepwell.commands.trained_models import TrainedModel, find_model
from stepwell_common.text import printable

if TYPE_CHECKING:
    from posttrain.sampling.conversation import Conversation


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="RUN", help="a step's name or hash, a sweep's member, or a model folder")
    add("--checkpoint", metavar="LABEL", help="a kept checkpoint, such as best or step-200")
    add("--base", action="store_true", help="talk to the model as it was before training")
    add("--model", metavar="FOLDER", help="where the base model is, if it has moved")
    add("--system", metavar="TEXT", help="a system prompt")
    add("--temperature", type=float, default=Sampling.temperature, help="0 is greedy (%(default)s)")
    add("--top-p", type=float, default=1.0, metavar="P", help="nucleus sampling (off)")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens (off)")
    add("--seed", type=int, default=0, metavar="N", help="of the random numbers (0)")
    add("--max-tokens", type=int, default=512, metavar="N", help="in an answer (512)")
    add("--max-length", type=int, default=4096, metavar="N", help="tokens in the conversation (4096)")
    flags.add_store_flag(parser)


def run(args: Namespace) -> int:
    sampling = Sampling(args.max_tokens, args.temperature, args.seed, args.top_p, args.top_k)
    if not any(Path(args.name, file).is_file() for file in ("config.json", "merged/config.json")):
        found = find_model(Store(args.store), args.name, args.checkpoint, args.model)
    elif args.checkpoint or args.base or args.model:
        raise UsageError(f"{args.name} is a model folder. --checkpoint, --base and --model need a run.")
    else:
        found = TrainedModel(Path(args.name))
    if args.base and not found.run:
        raise UsageError(f"--base needs a run, and {args.name} is a whole model.")
    require("train", "levanter", "transformers")
    from posttrain.data.chat import ChatTemplate, load_tokenizer
    from posttrain.hf.folders import model_folder
    from posttrain.sampling.conversation import Conversation

    base, trained = model_folder(found.base), None if args.base else found.run
    chat = ChatTemplate(load_tokenizer(found.tokenizer or base), found.template, found.template_kwargs)
    conversation = Conversation(base, trained, chat, sampling, found.precision, args.max_length)
    _talk(conversation, [{"role": "system", "content": args.system}] if args.system else [])
    return 0


def _talk(conversation: "Conversation", opening: list[dict]) -> None:
    messages = opening
    for line in _lines():
        if line == "/reset":
            messages = opening
            continue
        asked, answer = [*messages, {"role": "user", "content": line}], ""
        try:
            if any("\udc80" <= each <= "\udcff" for each in line):  # bytes that Python could not decode
                raise UsageError(f"{line[:60]!a} is not {sys.stdin.encoding} text. Convert the input.")
            for piece in conversation.answer(asked):
                print(printable(piece), end="", flush=True)
                answer += piece
        except (UsageError, KeyboardInterrupt) as error:
            if not sys.stdin.isatty():
                raise
            print(
                f"\n{error} That turn is left out. /reset starts again.".replace("\n ", "\n"), file=sys.stderr
            )
        else:
            messages = [*asked, {"role": "assistant", "content": answer}]
            print("\n", flush=True)


def _lines() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and a history)
        print("/reset starts again, Ctrl-C stops an answer, and Ctrl-D leaves.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if is_terminal else "").removeprefix("\ufeff").strip():
                yield line
