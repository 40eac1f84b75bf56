"""A stand-in for nvidia-smi, over the same state as the NVML stand-in."""

import os
import sys
import time
from pathlib import Path

from nvml_state import open_state, uuid_of

NAME = "NVIDIA H100 80GB HBM3"


def leave(status, message):
    print(message)
    sys.exit(status)


def cells(driver, gpu, index):
    enforced_mw = min(gpu.cap_mw, gpu.bmc_cap_mw or gpu.cap_mw)
    row = {
        "uuid": uuid_of(gpu),
        "index": index,
        "name": NAME,
        "persistence_mode": "Enabled" if driver.persistent else "Disabled",
        "utilization.gpu": gpu.busy_pct,
        "temperature.gpu": gpu.temp_c,
        "temperature.memory": gpu.memory_c or "N/A",
        "power.draw": f"{min(gpu.demand_mw, enforced_mw) / 1000:.2f}",
        "power.limit": f"{gpu.cap_mw / 1000:.2f}",
        "enforced.power.limit": f"{enforced_mw / 1000:.2f}",
        "power.default_limit": "700.00",
        "power.min_limit": "200.00",
        "power.max_limit": "700.00",
        "clocks.sm": gpu.ceiling_mhz or 1980,
        "clocks.max.graphics": 1980,
        "clocks_throttle_reasons.active": f"0x{gpu.reasons:016X}",
    }
    if not driver.old:
        row["temperature.gpu.tlimit"] = 87 - gpu.temp_c
        row["clocks_event_reasons.active"] = row["clocks_throttle_reasons.active"]
    return row


def query(driver, gpus, fields):
    for index, gpu in gpus.items():
        row = cells(driver, gpu, index)
        for field in set(fields) - row.keys():
            leave(2, f'Field "{field}" is not a valid field to query.')
        print(", ".join(str(row[field]) for field in fields))


def write(driver, gpu, option, value=""):
    if driver.denied:
        leave(4, "Insufficient Permissions")
    if gpu.ignores_writes:
        leave(0, "Changing this setting is not supported for GPU 0.\nAll done.")
    driver.writes += 1
    # Without persistence mode, an idle driver unloads as this process ends.
    if driver.persistent or gpu.busy_pct:
        if option == "-pl":
            gpu.cap_mw = round(float(value) * 1000)
        else:
            gpu.floor_mhz, gpu.ceiling_mhz = map(int, (value or "0,0").split(","))
    print("All done.")


def main(arguments):
    driver, rows = open_state(Path(os.environ["NVML_STAND_IN"]))
    while driver.hang:
        time.sleep(0.01)
    if driver.unloaded:
        leave(9, "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.")
    gpus = dict(enumerate(rows[: driver.count]))
    if arguments[0] == "-i":
        gpus = {i: gpu for i, gpu in gpus.items() if arguments[1] in (str(i), uuid_of(gpu))}
        arguments = arguments[2:]
    option, _, fields = arguments[0].partition("=")
    if option == "-L":
        print(
            *(f"GPU {i}: {NAME} (UUID: {uuid_of(g)})" for i, g in gpus.items() if not g.lost),
            sep="\n",
        )
    if any(gpu.lost for gpu in gpus.values()):
        leave(15, "Unable to determine the device handle for GPU: Unknown Error")
    if option == "--query-gpu":
        query(driver, gpus, fields.split(","))
    elif option == "--query-supported-clocks":
        print(*range(1980, 344, -15), sep="\n")
    elif option == "-q" and driver.old:
        print("    GPU Max Operating Temp    : 87 C\n    Memory Max Operating Temp    : 95 C")
    elif option in ("-pl", "-lgc", "-rgc"):
        for gpu in gpus.values():
            write(driver, gpu, *arguments)


main(sys.argv[1:])
