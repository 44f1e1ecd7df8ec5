"""Runs the exported model, once on each rank. Start it with torchrun; README.md beside it has the commands."""

import argparse
import math
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from graphsdk.errors import ConfigError, FileError, GraphSDKError, RuleError
from graphsdk.formats.torch.standalone.feeds import to_numpy
from graphsdk.formats.torch.standalone.launch import BACKENDS
from graphsdk.formats.torch.standalone.npz_files import read_npz, remove_stale_results, write_npz
from graphsdk.formats.torch.standalone.rank import ExportedRank
from graphsdk.formats.torch.standalone.tensor_files import replacing
from graphsdk.formats.torch.standalone.verification import verify
from graphsdk.formats.torch.standalone.weights import type_text

FOLDER = Path(__file__).resolve().parent


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--verify",
        action="store_true",
        help="run the sample that was saved with the export, and compare with graphsdk's results. This is the default "
        "if there is nothing to write",
    )
    parser.add_argument(
        "--input",
        metavar="FILE.npz",
        nargs="+",
        action="extend",
        default=[],
        help="the inputs, as np.savez(path, x=array) writes them: one file for all ranks, or one for each rank",
    )
    parser.add_argument("--out", metavar="DIR", type=Path, help="the folder for the outputs: rank0.npz and so on")
    parser.add_argument("--device", help="cpu, cuda or npu, perhaps with a number (default: a card if there is one)")
    parser.add_argument("--backend", choices=BACKENDS.values(), help="(default: the one that belongs to the device)")
    parser.add_argument(
        "--timeout", metavar="SECONDS", type=float, default=600, help="how long to wait for other ranks (default: 600)"
    )
    parser.add_argument(
        "--weights",
        metavar="FILE",
        nargs="+",
        action="extend",
        default=[],
        help="safetensors files with the tensors that the graph lacked; {rank} in a path stands for the rank",
    )
    parser.add_argument("--load", metavar="FILE", help="set the variables from this checkpoint before the run")
    parser.add_argument("--missing-ok", action="store_true", help="let that checkpoint lack some variables")
    parser.add_argument("--save", metavar="FILE", help="write the variables to this checkpoint after the run")
    parser.add_argument("--no-check-replicas", action="store_true", help="save even if copies of a variable differ")

    arguments = parser.parse_args()
    if (arguments.input or arguments.load) and not (arguments.out or arguments.save):
        parser.error("say where the results go, with --out or --save")
    if (arguments.missing_ok and not arguments.load) or (arguments.no_check_replicas and not arguments.save):
        parser.error("--missing-ok goes with --load, and --no-check-replicas with --save")
    if not 0 < arguments.timeout < math.inf:
        parser.error("--timeout must be a number of seconds above 0")
    return arguments


def say(text: str, *, is_error: bool = False) -> None:
    """Print a text in one piece, so that those of the ranks do not mix, and with control characters escaped."""
    escaped = "".join(own if own.isprintable() or own == "\n" else ascii(own)[1:-1] for own in text)
    stream = sys.stderr if is_error else sys.stdout
    stream.write(escaped + "\n")
    stream.flush()


def verify_and_report(rank: ExportedRank) -> bool:
    agrees, lines = verify(rank)
    for line in lines:
        say(f"rank {rank.world.rank}: {line}")
    if rank.world.rank == 0:
        backend = f" with {dist.get_backend()}" if dist.is_initialized() else ""
        verdict = "verified: the results agree with" if agrees else "FAILED: the results differ from"
        say(f"{verdict} graphsdk's, on {rank.world.size} x {rank.world.device.type}{backend}")
    return agrees


def run_once(rank: ExportedRank, arguments: argparse.Namespace) -> None:
    world, paths = rank.world, arguments.input
    if len(paths) not in (0, 1, world.size):
        raise ConfigError(f"got {len(paths)} input files for {world.size} ranks; pass one, or one for each rank")
    if arguments.out and arguments.out.exists() and not arguments.out.is_dir():
        raise FileError(f"--out {arguments.out} is a file; name a folder")
    if arguments.save:
        rank.check_has_checkpoints()
    feed = read_npz(paths[world.rank % len(paths)]) if paths else {}
    if arguments.load:
        rank.load_checkpoint(arguments.load, missing_ok=arguments.missing_ok)

    outputs = rank.run(feed)
    arrays = {name: to_numpy(output) for name, output in outputs.items()}
    if world.size > 1:  # No rank writes a result unless all have one.
        dist.barrier()

    if arguments.out:
        path = arguments.out / f"rank{world.rank}.npz"
        with replacing(path) as file:
            write_npz(file, arrays)
        remove_stale_results(arguments.out, world.size, paths)
        contents = ", ".join(f"{name} {type_text(output.dtype, output.shape)}" for name, output in outputs.items())
        say(f"wrote {path}: {contents}")
    if arguments.save:
        rank.save_checkpoint(arguments.save, check_replicas=not arguments.no_check_replicas)
        if world.rank == 0:
            say(f"wrote {arguments.save}")


def line_of_model(error: Exception) -> str:
    """Return the line of the model's code at which an error arose, for a message."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).parent == FOLDER and frame.name == "forward"]
    return f"\n  at {own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""


def main() -> int:
    arguments = parse_arguments()
    # By default, a GPU's convolutions keep only 10 bits of an fp32 number.
    torch.backends.cudnn.allow_tf32 = False
    writes = arguments.out or arguments.save
    try:
        rank = ExportedRank(
            FOLDER,
            device=arguments.device,
            backend=arguments.backend,
            timeout=arguments.timeout,
            weights=arguments.weights,
            check_shapes=bool(arguments.input),
        )
        agrees = True
        if arguments.verify or not writes:
            agrees = verify_and_report(rank)
            if agrees and writes:
                rank.reset()
        if agrees and writes:
            run_once(rank, arguments)
    except (GraphSDKError, RuleError, RuntimeError, LookupError, ValueError, ArithmeticError, MemoryError) as error:
        own_rank = f"rank {dist.get_rank()}: " if dist.is_initialized() else ""
        say(f"error: {own_rank}{error}{line_of_model(error)}", is_error=True)
        return 1
    except KeyboardInterrupt:
        return 130
    rank.world.close()
    if dist.is_initialized():
        dist.destroy_process_group()
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
