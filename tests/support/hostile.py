"""Text that would act on a page or a terminal if it were not kept as text."""

HOSTILE = [
    "</script><b id=x>",
    "</pre><img src=x.png>",
    '" title="y',
    "' id='x",
    "<!--",
    "$3 or $4",
    r"\(x\)",
    "![a](x.png)",
    "\x1b[31m",
    "\u202e",
]
