"""Descriptions of format 1, whose buffers come in a fixed order, as those of format 2."""


def upgraded(text):
    version, family, *words = text.split()
    if version != "v1":
        return text
    fields = dict(word.split("=") for word in words if word != ";")

    def on(key):
        return fields.get(key, "none") not in ("none", "false")

    if family.startswith("quantize"):
        operands = {
            "tiles": family == "quantize_groups",
            "input": True,
            "straight_maxima": fields["straight"] == "given",
            "transposed_maxima": fields["transposed"] == "given",
            "sizes": on("skips_idle"),
        }
        results = {
            copy + part: fields[copy] != "no_copy"
            for copy in ("straight", "transposed")
            for part in ("", "_scales")
        }
    else:
        scaled = fields.get("scaling", "unscaled") != "unscaled"
        operands = {
            "a": True,
            "b": True,
            "a_scales": scaled and fields.get("a_storage", fields["a"]) == fields["a"],
            "b_scales": scaled,
            "b_index": on("indexed"),
            "up": on("gated"),
            "up_scales": on("gated") and scaled,
            "up_index": on("up_indexed"),
            "bias": on("bias"),
            "residual": on("residual"),
            "sizes": family == "ragged",
            "skipped": on("skips"),
        }
        results = {
            "result": True,
            "product": on("keeps_products"),
            "up_product": on("keeps_products") and on("gated"),
            "workspace": family == "split_k",
        }
    slots = [
        f"{kind}={','.join(name for name in names if names[name])}"
        for kind, names in (("operands", operands), ("results", results))
    ]
    return " ".join(["v2", family, *words, *slots])
