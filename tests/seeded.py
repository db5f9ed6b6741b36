"""Programs of any form, with seeded options and params."""

import random

from support import SHIPPED, bind_all

from cake_jit.jit.program import Program


def seeded_programs(form, device, count):
    """On a GPU the routed ones come first. All are built at once."""
    generator, family = random.Random(form), SHIPPED.family_of(form)
    programs = SHIPPED.programs(form, "sm_90a", {}) if device.type == "cuda" else []
    count += len(programs)
    while len(programs) < count:
        options, params = (
            {name: generator.choice(choice.values) for name, choice in choices.by_name.items()}
            for choices in (family.options_of(form), family.backends[device.type].params)
        )
        if not family.broken_rule(form, device.type, options | params):
            programs.append(Program(family, form, device.type, options, params))
    bind_all(programs, device)
    return programs
