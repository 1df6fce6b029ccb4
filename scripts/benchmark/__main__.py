"""Times cnn_raw beside the best tuned peer. Run it on an idle machine: python scripts/benchmark

The peers are Keras as installed, Keras with oneDNN on and off, and PyTorch with channels_last and fused
Adam, with torch.compile and without. Where the machine has bfloat16, PyTorch also runs under autocast. All
but the first keep freed memory. Everyone takes a GPU if there is one. Prints a Markdown table.
"""

import argparse
import importlib.metadata
import json
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))  # times this checkout, installed or not

import costs
import speed
from bench import Bench, Row
from networks import NETWORKS
from timing import cores

ORDER = (
    speed.training, speed.today, speed.untuned, speed.python, speed.inference, speed.published,
    costs.startup, costs.photos, costs.job, costs.accuracy,
)  # fmt: skip
SECTIONS = {section.__name__: section for section in ORDER}
HEADER = "| What | cnn_raw | Against | Result | Target | Met |\n| --- | --- | --- | --- | --- | --- |"


def parse(argv) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python scripts/benchmark",
        description=__doc__,
        epilog="sections:\n" + "\n".join(f"  {name:11}{job.__doc__}" for name, job in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--sections", nargs="+", choices=SECTIONS, default=SECTIONS, metavar="NAME", help="default: all")
    add("--networks", nargs="+", choices=NETWORKS, metavar="NAME", help="any of " + ", ".join(NETWORKS))
    add("--rounds", type=int, default=3, help="measurements of each contestant (default: 3)")
    add("--length", type=float, default=1, help="factor on the batches in a measurement; about 30 on a GPU")
    add("--data", default="cifar10", help="for the sections startup, photos and job (default: cifar10)")
    add("--photos", nargs="+", type=Path, metavar="DIR", help="each holds train/ and test/ or val/, by class")
    add("--torch", default=sys.executable, metavar="PYTHON", help="a Python with PyTorch (default: this one)")
    add("--bfloat16", action="store_true", help="time it even where the hardware lacks it")
    add("--epochs", type=int, default=3, help="for the section job, from 2 to 30 (default: 3)")
    recipes = list(costs.ACCURACY_TARGETS)
    add("--recipes", nargs="+", choices=recipes, default=recipes[:2], help="default: the first two")
    add("--seeds", nargs="+", type=int, default=[0], help="for the section accuracy (default: 0)")
    add("--json", type=Path, default=Path(time.strftime("runs/benchmark-%Y%m%d-%H%M%S.json")), metavar="FILE")
    flags = parser.parse_args(argv)
    if flags.rounds < 1 or flags.length <= 0 or not 2 <= flags.epochs <= costs.FULL_LENGTH:
        parser.error("--rounds and --length must be above 0, and --epochs from 2 to 30")
    if flags.json.exists():
        parser.error(f"{flags.json} exists; give another --json")
    return flags


def machine(bench: Bench) -> str:
    info = Path("/proc/cpuinfo")
    cpu = dict(re.findall(r"^(.+?)\s*: (.*)$", info.read_text(), re.M)) if info.exists() else {}
    name = cpu.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in cpu:  # a virtual machine's CPU often has no fuller name
        vectors = "AVX-512" if "avx512f" in cpu["flags"] else "AVX2" if "avx2" in cpu["flags"] else "no AVX2"
        name += f" (family {cpu['cpu family']}, model {cpu['model']}, {vectors})"
    parts = [f"{cores()} cores of {name}"]
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        parts += subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
    parts += [f"{name} {importlib.metadata.version(name)}" for name in ("tensorflow", "keras")]
    if "PyTorch" in bench.peers:
        parts.append(f"torch {bench.peer('PyTorch').ask('version')}")
    return "; ".join(parts)


def markdown(row: Row) -> str:
    bound = row.most if row.least is None else row.least
    target, met = ("", "") if bound is None else (row.form.format(bound), "yes" if row.met else "NO")
    return f"| {' | '.join([row.what, row.ours, row.other, row.form.format(row.figure), target, met])} |"


def main(argv=None) -> None:
    flags, start = parse(argv), time.perf_counter()
    flags.json.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, Bench(flags, Path(scratch)) as bench:
        result = {
            "machine": machine(bench),
            "flags": vars(flags) | {"sections": [*flags.sections]},
            "rows": [],
        }
        print(f"{result['machine']}. Medians of {flags.rounds} alternating rounds.")
        if "PyTorch" not in bench.peers:
            print("PyTorch is not installed, so the best peer may be missing: pip install '.[benchmark]'")
        print(f"\n{HEADER}", flush=True)
        for section in flags.sections:
            for row in SECTIONS[section](bench):
                print(markdown(row), flush=True)
                result["rows"].append({"section": section, **row._asdict(), "met": row.met})
                result["seconds"] = time.perf_counter() - start
                flags.json.write_text(json.dumps(result, indent=1, default=str))
    print(f"Every measurement is in {flags.json}", file=sys.stderr)


if __name__ == "__main__":
    main()
