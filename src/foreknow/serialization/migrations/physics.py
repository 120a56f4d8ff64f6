"""Format 1 to format 2 for `forecast` and `solve`."""

from typing import Any

from foreknow.serialization.state import JsonObject, ModelState

_FORECAST_TENSOR_NAMES = {
    "centre": "state_center",
    "channel size": "channel_scale",
    "end covariance": "final_covariance",
    "end doubt": "final_parameter_sensitivity",
    "end mean": "final_mean",
    "end surprise": "final_log_noise_factor",
    "end time": "final_time",
    "error": "sensor_variance",
    "groups": "variance_groups",
    "hidden": "hidden_weights",
    "input centre": "input_center",
    "input size": "input_scale",
    "longest step": "max_substep",
    "noise": "process_variance",
    "pace": "angular_frequency",
    "parameters": "parameters",
    "past states": "training_states",
    "past times": "training_times",
    "prior mean": "prior_mean",
    "prior variance": "prior_variance",
    "root": "covariance_root",
    "size": "state_scale",
    "step": "time_step",
    "unit": "constant_scale",
    "widening": "interval_factors",
}


def _migrate_time_encoding(clock: tuple[float, str] | None) -> JsonObject | None:
    """Format 1 stored `[origin, unit]`, without the format or the span of the training dates."""
    return {"origin": clock[0], "unit": clock[1], "date_format": None, "duration": 0.0} if clock else None


def migrate_forecast(state: ModelState[Any]) -> None:
    """Convert the state of a `forecast` model in place."""
    root = state.manifest
    layout = root["layout"]
    state.report = root["model"]["report"]
    state.manifest = {
        "problem": root["problem"],
        "horizon": root["model"]["horizon"],
        "node_count": root["model"]["nodes"],
        "layout": {
            "time_column": layout["time"],
            "trajectory_column": layout["trajectory"],
            "space_columns": layout["space"],
            "channels": layout["channels"],
            "channel_columns": layout["columns"],
            "channel_positions": layout["places"],
            "time_encoding": _migrate_time_encoding(layout["clock"]),
        },
    }
    tensors = state.tensors["forecast"]
    state.tensors["forecast"] = {_FORECAST_TENSOR_NAMES[name]: tensor for name, tensor in tensors.items()}


def _migrate_program(program: JsonObject) -> JsonObject:
    steps = [["integer" if operation == "whole" else operation, *operands] for operation, *operands in program["steps"]]
    return {"steps": steps, "results": program["results"]}


def migrate_solve(state: ModelState[Any]) -> None:
    """Convert the state of a `solve` model in place."""
    root = state.manifest
    model = root["model"]
    state.report = model["report"]
    state.manifest = {
        "fields": model["fields"],
        "equations": model["equations"],
        "problem_text": model["problem"],
        "time_axis": model["time"],
        "marching_axis": model["marched"],
        "time_encoding": _migrate_time_encoding(model["clock"]),
        "networks": [
            {
                "axes": network["axes"],
                "periodic_axes": network["periodic"],
                "hidden_sizes": network["hidden"],
                "outputs": network["outputs"],
                "weight_offset": network["start"],
            }
            for network in root["networks"]
        ],
        "programs": [_migrate_program(program) for program in root["programs"]],
        "subdomains": [
            {
                "bounds": subdomain["domain"]["bounds"],
                "disc_axes": subdomain["domain"]["disc"],
                "periodic_axes": subdomain["domain"]["periodic"],
                "symbol_values": subdomain["settings"],
                "program_index": subdomain["program"],
            }
            for subdomain in root["pieces"]
        ],
    }
