"""Every rule, by id. A new rule is one function in the file for its topic."""

from coremill.checks.linting.rule import REGISTERED
from coremill.checks.linting.rules import numerics, placement, shapes, states, weights  # noqa: F401

RULES = {each.id: each for each in sorted(REGISTERED, key=lambda r: ("GSNQ".index(r.id[0]), int(r.id[1:])))}

# No program's text can show these.
NEED_A_RUN = {
    "N4": 'An activation above 65504 overflows fp16. `verify(engine="fp16")` names the op.',
    "N8": 'The Neural Engine loses values under 6.1e-5. `verify(engine="ane-sim")` imitates that.',
}
