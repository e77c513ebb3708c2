"""Turn a sentence into a typed record: `python extract_record.py "Ada is 36, and lives in Oslo."`.

It needs `pip install pydantic`.
"""

import sys
from pathlib import Path

from pydantic import BaseModel, Field

import coremill


class Person(BaseModel):
    name: str = Field(max_length=40)  # bounds keep a small model from running on
    age: int = Field(ge=0, le=120)
    city: str = Field(max_length=40)


if not Path("smollm2").exists():
    coremill.convert("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2")

# The model does not see the schema, so the prompt says what is wanted.
prompt = f"{sys.argv[1]}\n\nGive this person's name, age and city as JSON."
reply = coremill.load("smollm2").generate(prompt, json_schema=Person.model_json_schema())
print(repr(Person.model_validate_json(reply.text)))
