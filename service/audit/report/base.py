"""What every part of a report shares."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Evidence = Literal["measured", "simulated", "predicted", "not_run"]
GraphName = Literal["original", "rewritten"]


class Record(BaseModel):
    # An infinite error is written as "Infinity". As null it would pass `error > limit` in jq and JavaScript.
    model_config = ConfigDict(ser_json_inf_nan="strings", use_attribute_docstrings=True)
