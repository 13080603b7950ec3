"""This machine's read bandwidth and peak int8 rate, which bound decoding and prompts. Needs a C++ compiler.

python benchmarks/limits.py [--threads N]
"""

import os
import platform
import tempfile
from pathlib import Path

import harness


def main() -> None:
    parser = harness.parser(__doc__, "limits")
    parser.add_argument("--mib", type=harness.positive, default=1024, help="to read; far more than the caches hold")
    parser.add_argument("--repeats", type=harness.positive, default=5)
    arguments = parser.parse_args()

    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "limits"), Path(__file__).with_suffix(".cpp")
        harness.run([os.environ.get("CXX", "c++"), "-std=c++17", "-O3", native, "-pthread", source, "-o", program])
        read, rate, kind = harness.run([program, arguments.threads, arguments.mib, arguments.repeats]).output.split()
    row = {"read_gb_per_second": float(read), "int8_gop_per_second": float(rate), "instructions": kind}
    harness.print_table(
        ["Threads", "Read GB/s", "Int8 GOP/s", "Instructions"],
        [[arguments.threads, harness.number(float(read)), harness.number(float(rate), 0), kind]],
    )
    harness.save(arguments, [row], ["threads"])


if __name__ == "__main__":
    main()
