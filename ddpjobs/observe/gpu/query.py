"""Prints a `GpuFacts` for each GPU on the command line, as JSON. It opens no context, and so occupies no GPU."""

import json
import sys

from ddpjobs.cluster.gpu_binding import GpuFacts
from ddpjobs.cluster.gpu_vendors import gpu_vendor
from ddpjobs.cluster.gpu_vendors.interface import GpuError
from ddpjobs.util.log import suppress_and_log


def main() -> None:
    found = []
    with suppress_and_log(GpuError):
        library = gpu_vendor().open_library()
        for entry, gpu in library.find(sys.argv[1:]).items():
            with suppress_and_log(GpuError):
                device = library.open(gpu)
                facts = GpuFacts(entry, near=device.near_cores())
                if not gpu.is_mig:  # The whole GPU's mode and processes say nothing about one slice.
                    facts = facts._replace(mode=device.sharing_mode(), pids=tuple(pid for pid, _ in device.processes()))
                found.append(facts)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
