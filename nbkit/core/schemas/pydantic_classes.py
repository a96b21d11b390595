"""The JSON schema of a pydantic class, narrowed to what the class can parse.

pydantic's own allows more: any string for a `Decimal`, any scheme for an `HttpUrl`, 29 February in any year.
The patterns keep to the syntax that llama.cpp's grammars have too.
"""

from __future__ import annotations

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from nbkit.core.schemas.narrowing import portable
from nbkit.core.schemas.reading import Node, nodes

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = f"{_CLOCK}(:[0-5][0-9]([.][0-9]{{1,6}})?)?"
_ZONES = {"aware": f"(Z|[+-]{_CLOCK})", "naive": "", None: f"(Z|[+-]{_CLOCK})?"}
_COUNT = "[0-9]{1,6}"
_SECONDS = f"{_COUNT}([.]{_COUNT})?S"
_HOURS = f"T({_COUNT}H({_COUNT}M)?({_SECONDS})?|{_COUNT}M({_SECONDS})?|{_SECONDS})"
_DAYS = f"({_COUNT}Y({_COUNT}M)?({_COUNT}D)?|{_COUNT}M({_COUNT}D)?|{_COUNT}[WD])"
_NUMBER = "(0|[1-9][0-9]*)([.][0-9]+)?"
_LABEL = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HOST = f"(({_LABEL}[.])*[a-zA-Z]({_LABEL}|-{_LABEL})?|({_BYTE}[.]){{3}}{_BYTE})"
_PORT = "(:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}))?"
_PATH = "([/?#][a-zA-Z0-9._~:/?#@!$&()*+,;=%-]*)?"
_UUID = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_EMAIL = f"[a-zA-Z0-9_%+-]+([.][a-zA-Z0-9_%+-]+)*@({_LABEL}[.])+[a-zA-Z]{{2,24}}"
_KEYS = {"integer": "(0|-?[1-9][0-9]*)", "number": f"-?{_NUMBER}", "boolean": "(true|false)"}
_EXACT_DIGITS = 15  # a JSON number is parsed as a float
_MOST_PLACES = 4


def schema_of(model: Any) -> Node:
    schema = model.model_json_schema(schema_generator=_Parsable)
    for _, node in list(nodes(schema)):
        if node.get("format") in ("email", "name-email"):
            del node["format"]
            node.update(_matching(_EMAIL))
        elif node.get("format") == "ipvanyaddress":
            del node["format"]
            node["anyOf"] = [{"type": "string", "format": form} for form in ("ipv4", "ipv6")]
        node.pop("uniqueItems", None)  # a set drops duplicates itself
    return portable(schema)


class _Parsable(GenerateJsonSchema):
    def date_schema(self, schema: Any) -> Node:
        return _matching(_DATE)

    def time_schema(self, schema: Any) -> Node:
        return _matching(_TIME + _ZONES.get(schema.get("tz_constraint"), "Z"))

    def datetime_schema(self, schema: Any) -> Node:
        return _matching(f"{_DATE}[T ]{_TIME}{_ZONES.get(schema.get('tz_constraint'), 'Z')}")

    def timedelta_schema(self, schema: Any) -> Node:
        return _matching(f"-?P({_DAYS}({_HOURS})?|{_HOURS})")

    def complex_schema(self, schema: Any) -> Node:
        return _matching(f"-?{_NUMBER}(j|[+-]{_NUMBER}j)?")

    def float_schema(self, schema: Any) -> Node:
        plain = super().float_schema(schema)
        return plain if schema.get("allow_inf_nan", True) else _within(plain, _EXACT_DIGITS)

    def decimal_schema(self, schema: Any) -> Node:
        number = next(each for each in super().decimal_schema(schema)["anyOf"] if each["type"] == "number")
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        if digits is None and places is None:
            as_text = [_matching(f"-?{_NUMBER}")] if len(number) == 1 else []  # bounds do not apply to a string
            return {"anyOf": [_within(number, _EXACT_DIGITS), *as_text]}
        options = []
        for after in range(min(digits, _MOST_PLACES) + 1) if places is None else [places]:
            before, shown = _EXACT_DIGITS if digits is None else digits - after, min(after, _MOST_PLACES)
            bounded = _within({"multipleOf": 1 / 10**shown, **number}, min(before, _EXACT_DIGITS - shown))
            if before > 0:
                options.append(bounded)
            else:  # pydantic counts a digit before the point in 0
                options.append({**bounded, "exclusiveMinimum": max(0, bounded["exclusiveMinimum"])})
                options.append({**bounded, "exclusiveMaximum": min(0, bounded["exclusiveMaximum"])})
            if len(number) == 1 and before > 0:
                whole = f"[1-9][0-9]{{0,{before - 1}}}"
                options.append(_matching(f"-?(0|{whole})" + (f"([.][0-9]{{1,{after}}})?" if after else "")))
        return {"anyOf": options}

    def url_schema(self, schema: Any) -> Node:
        schemes = [scheme.replace("+", "[+]") for scheme in schema.get("allowed_schemes") or ("https", "http", "ftp")]
        address = f"([a-zA-Z0-9]+(:[a-zA-Z0-9]+)?@)?{_HOST}{_PORT}{_PATH}"
        rest = "(localhost)?/[a-zA-Z0-9._~][a-zA-Z0-9._~/%-]*" if schemes == ["file"] else address
        longest = {"maxLength": schema["max_length"]} if schema.get("max_length") else {}
        return {**_matching(f"({'|'.join(schemes)})://{rest}"), **longest}

    multi_host_url_schema = url_schema

    def dict_schema(self, schema: Any) -> Node:
        """A key is a string, which must parse as the key's type."""
        plain = super().dict_schema(schema)
        keys = self.generate_inner(schema["keys_schema"]) if "keys_schema" in schema else {}
        pattern = _UUID if keys.get("format") == "uuid" else _KEYS.get(keys.get("type", ""))
        if pattern and not keys.keys() & {"enum", "const"}:
            plain["propertyNames"] = {"pattern": f"^{pattern}$"}
        elif "patternProperties" in plain:
            ((pattern, values),) = plain.pop("patternProperties").items()
            plain |= {"propertyNames": {"pattern": pattern}, "additionalProperties": values}
        return plain

    def tagged_union_schema(self, schema: Any) -> Node:
        """A union whose discriminator is a function has no tag to name."""
        plain = super().tagged_union_schema(schema)
        return plain if "discriminator" in plain else {"anyOf": plain["oneOf"]}


def _matching(pattern: str) -> Node:
    return {"type": "string", "pattern": f"^{pattern}$"}


def _within(number: Node, digits: int) -> Node:
    """With at most so many digits before the point."""
    low = max(number.get("exclusiveMinimum", -(10**digits)), -(10**digits))
    high = min(number.get("exclusiveMaximum", 10**digits), 10**digits)
    return {**number, "exclusiveMinimum": low, "exclusiveMaximum": high}
