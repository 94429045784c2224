"""Write small FlowJo workspaces and Gating-ML files, with the elements that those programs write."""

from xml.sax.saxutils import quoteattr

NAMESPACES = " ".join(
    f'xmlns:{prefix}="http://www.isac-net.org/std/Gating-ML/v2.0/{name}"'
    for prefix, name in {
        "gating": "gating",
        "transforms": "transformations",
        "data-type": "datatypes",
    }.items()
)


def dimension(channel, low=None, high=None, extra=""):
    limits = "".join(f' gating:{end}="{at}"' for end, at in (("min", low), ("max", high)) if at is not None)
    name = f"<data-type:fcs-dimension data-type:name={quoteattr(channel)}/>"
    return f"<gating:dimension{limits} {extra}>{name}</gating:dimension>"


def population(name, limits, *children, count=-1):
    """A rectangle. `limits` maps channels to (low, high)."""
    sides = "".join(dimension(channel, *ends) for channel, ends in limits.items())
    return (
        f'<Population name={quoteattr(name)} owningGroup="" count="{count}">'
        f'<Gate><gating:RectangleGate eventsInside="1">{sides}</gating:RectangleGate></Gate>'
        f"<Subpopulations>{''.join(children)}</Subpopulations></Population>"
    )


def drawn(name, kind, channels, content):
    """A gate of another kind than a rectangle."""
    gate = f"<gating:{kind}>{''.join(map(dimension, channels))}{content}</gating:{kind}>"
    return f"<Population name={quoteattr(name)}><Gate>{gate}</Gate></Population>"


def vertices(*points):
    places = ("".join(f'<gating:coordinate data-type:value="{at}"/>' for at in point) for point in points)
    return "".join(f"<gating:vertex>{place}</gating:vertex>" for place in places)


def axis(channel, kind="linear", gain=1, **parameters):
    usual = {
        "linear": {"minRange": 0, "maxRange": 262_144},
        "log": {"offset": 1, "decades": 5.41854},
        "biex": {"length": 256, "maxRange": 262_144, "neg": 0, "width": -100, "pos": 4.41854},
        "logicle": {"T": 262_144, "W": 1, "M": 4.41854, "A": 0},
        "fasinh": {"T": 262_144, "M": 4.41854, "A": 1},
    }
    given = " ".join(f'transforms:{key}="{at}"' for key, at in (usual.get(kind, {}) | parameters).items())
    named = f'<data-type:parameter data-type:name="{channel}"/>'
    return f'<transforms:{kind} {given} gain="{gain}">{named}</transforms:{kind}>'


def boolean(kind, name, *paths):
    dependents = "".join(f"<Dependent name={quoteattr(path)}/>" for path in paths)
    return f'<{kind}Node name="{name}" owningGroup=""><Dependents>{dependents}</Dependents></{kind}Node>'


def spillover(detectors, matrix):
    names = "".join(f'<data-type:parameter data-type:name="{name}"/>' for name in detectors)
    rows = "".join(
        f'<transforms:spillover data-type:parameter="{dye}">'
        + "".join(
            f'<transforms:coefficient data-type:parameter="{name}" transforms:value="{value}"/>'
            for name, value in zip(detectors, row, strict=True)
        )
        + "</transforms:spillover>"
        for dye, row in zip(detectors, matrix, strict=False)
    )
    return (
        '<transforms:spilloverMatrix prefix="Comp-" suffix="" name="Own">'
        f"<data-type:parameters>{names}</data-type:parameters>{rows}</transforms:spilloverMatrix>"
    )


def sample(name, *populations, events=300, matrix="", axes="", keywords=None):
    words = {"$TOT": events} | (keywords or {})
    listed = "".join(f'<Keyword name="{key}" value="{value}"/>' for key, value in words.items())
    return (
        f'<Sample><DataSet uri="file:/D:/My%20study/{name}"/>{matrix}'
        f"<Transformations>{axes}</Transformations>"
        f'<Keywords>{listed}</Keywords><SampleNode name="{name.rpartition("/")[2]}" sampleID="{name}">'
        f"<Subpopulations>{''.join(populations)}</Subpopulations></SampleNode></Sample>"
    )


def write_workspace(path, *samples):
    body = f"<Groups/><SampleList>{''.join(samples)}</SampleList>"
    path.write_text(f'<Workspace flowJoVersion="10.8.1" {NAMESPACES}>{body}</Workspace>', encoding="utf-8")
    return path


def write_gating_ml(path, *gates):
    path.write_text(f"<gating:Gating-ML {NAMESPACES}>{''.join(gates)}</gating:Gating-ML>", encoding="utf-8")
    return path
