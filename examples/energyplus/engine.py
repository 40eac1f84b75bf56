"""Steps EnergyPlus with some schedules in a caller's hands, and couples it to `coldaisle cosim`."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import pyenergyplus
from pyenergyplus.api import EnergyPlusAPI

Model = dict[str, Any]
_WEATHER = Path(pyenergyplus.__file__).parent / "data" / "weather"


class PlantError(Exception):
    pass


def weather_file(name: str) -> Path:
    """An EPW file, or a city that pyenergyplus ships."""
    shipped = sorted(f for f in _WEATHER.iterdir() if name.lower() in f.name.lower())
    if not (path := shipped[0] if shipped else Path(name)).is_file():
        raise argparse.ArgumentTypeError(f"{name!r} is neither a file nor a city in {_WEATHER}")
    return path


def read_model(path: Path, name: str, replaced: dict[str, str | None]) -> Model:
    """Without its outputs, and without each `replaced` object, or the whole of a kind for None."""
    try:
        model: Model = json.loads(path.read_bytes())
        for kind, item in replaced.items():
            (model if item is None else model[kind]).pop(item or kind)
    except OSError as error:
        raise PlantError(f"{path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise PlantError(f"{path} is not {name} as epJSON") from None
    return {kind: objects for kind, objects in model.items() if not kind.startswith("Output")}


def set_period(model: Model, start: date, days: int, step_s: int) -> None:
    model["Timestep"] = {"Timestep": {"number_of_timesteps_per_hour": 3600 // step_s}}
    end = start + timedelta(days=days - 1)
    model["RunPeriod"] = {
        "Run": {
            f"{edge}_{part}": value
            for edge, day in (("begin", start), ("end", end))
            for part, value in (("month", day.month), ("day_of_month", day.day))
        }
    }


def set_by_schedule(model: Model, node: str, schedule: str) -> None:
    model.setdefault("SetpointManager:Scheduled", {})[f"{node} control"] = {
        "control_variable": "Temperature",
        "schedule_name": schedule,
        "setpoint_node_or_nodelist_name": node,
    }


def step_through(
    model: Model,
    weather: Path,
    variables: dict[str, tuple[str, str]],
    schedules: dict[str, float],
    control: Callable[[dict[str, float]], dict[str, float]],
) -> None:
    """After each step `control` is given the variables, and returns the schedules' next values."""
    api = EnergyPlusAPI()
    state, exchange = api.state_manager.new_state(), api.exchange
    failures: list[BaseException] = []
    for name, value in schedules.items():
        model.setdefault("Schedule:Constant", {})[name] = {"hourly_value": value}

    def actuate(_: Any) -> None:
        for name, value in schedules.items():
            handle = exchange.get_actuator_handle(
                state, "Schedule:Constant", "Schedule Value", name
            )
            exchange.set_actuator_value(state, handle, value)

    def report(_: Any) -> None:
        nonlocal schedules
        if (
            not exchange.warmup_flag(state) and exchange.kind_of_sim(state) == 3
        ):  # The weather file.
            schedules = control({n: _read(api, state, *each) for n, each in variables.items()})

    def guarded(callback: Callable[[Any], None]) -> Callable[[Any], None]:
        """An exception cannot pass through the engine, which would print it and carry on."""

        def call(argument: Any) -> None:
            try:
                if not failures and exchange.api_data_fully_ready(state):
                    callback(argument)
            except BaseException as error:
                failures.append(error)
                api.runtime.stop_simulation(state)

        return call

    for variable in variables.values():
        exchange.request_variable(state, *variable)
    api.runtime.set_console_output_status(state, False)
    api.runtime.callback_begin_zone_timestep_before_init_heat_balance(state, guarded(actuate))
    api.runtime.callback_end_zone_timestep_after_zone_reporting(state, guarded(report))
    try:
        _simulate(api, state, model, weather)
    finally:
        api.state_manager.delete_state(state)
        if failures:
            raise failures[0]


@contextmanager
def coldaisle(site: Path) -> Iterator[Callable[[dict[str, Any]], dict[str, float | None]]]:
    """The whole coupling: send a line of readings, and get back each actuator's value or None."""
    command = [sys.executable, "-m", "coldaisle", "cosim", "--config", str(site)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as process:

        def exchange(line: dict[str, Any]) -> dict[str, float | None]:
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                process.stdin.write(f"{json.dumps(line)}\n".encode())
                process.stdin.flush()
            if not (reply := process.stdout.readline()):
                raise PlantError("coldaisle stopped")
            answer = json.loads(reply)
            settings: dict[str, float | None] = answer["actuators"]
            notes = [f"{key} {settings[key]}: {why}" for key, why in answer["reasons"].items()]
            notes += [f"{event['kind']}: {event['message']}" for event in answer["events"]]
            for note in notes:
                print(f"{line['time_s'] / 3600:6.2f} h  {note}", file=sys.stderr)
            return settings

        yield exchange


def _read(api: EnergyPlusAPI, state: Any, variable: str, owner: str) -> float:
    handle = api.exchange.get_variable_handle(state, variable, owner)
    if handle < 0:
        raise PlantError(f"the model has no {owner!r}")
    return api.exchange.get_variable_value(state, handle)


def _simulate(api: EnergyPlusAPI, state: Any, model: Model, weather: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path, log = Path(folder, "model.epJSON"), Path(folder, "eplusout.err")
        path.write_text(json.dumps(model))
        if api.runtime.run_energyplus(state, ["-d", folder, "-w", str(weather), str(path)]):
            lines = log.read_text(errors="replace").splitlines() if log.exists() else []
            severe = [line.strip() for line in lines if "Severe" in line or "Fatal" in line]
            raise PlantError("\n".join(["EnergyPlus failed", *severe[:5]]))
