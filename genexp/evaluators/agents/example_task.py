"""The task of `+experiment=agent`: find out where an order is, with two tools. `generated:parcels` teaches it."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import ToolDef, ToolError

from genexp.data import generated, generated_parcels


async def find_parcel(order: int) -> str:
    return generated_parcels.parcel_of(order)


async def track_parcel(parcel: str) -> str:
    if not generated_parcels.is_parcel(parcel):
        raise ToolError(f"There is no parcel {parcel}.")
    return generated_parcels.city_of(parcel)


@task
def parcels(split: str = "validation") -> Task:
    rows = generated.rows("generated:parcels", split, seed=0)
    tools = []
    for function in (find_parcel, track_parcel):
        description, parameter, _ = generated_parcels.TOOLS[function.__name__]
        tools.append(ToolDef(function, function.__name__, description, {parameter: f"The {parameter}"}))
    return Task(
        dataset=[Sample(row.values["question"], target=row.values["city"]) for row in rows],
        solver=[use_tools(*tools), generate()],
        scorer=includes(),
        message_limit=8,
    )
