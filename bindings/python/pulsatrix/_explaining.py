"""A model's explanations, their faithfulness, and reports of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from numpy.typing import NDArray

from pulsatrix._builders import Builders
from pulsatrix._call import Call
from pulsatrix._convert import constant, file_path, read
from pulsatrix._tensor import Tensor
from pulsatrix._tokenizer import Tokenizer
from pulsatrix.c import check, ffi, lib
from pulsatrix.errors import ArgumentError
from pulsatrix.types import (
    ExplainMethod,
    ExplainOptions,
    Explanation,
    Faithfulness,
    FilePath,
    LrpOptions,
    Node,
    Operand,
    Operands,
)

Array = NDArray[Any]


class Options(ExplainOptions, total=False):
    """All that the methods which explain take as keywords."""

    nodes: Sequence[Node] | None
    """The nodes whose relevance is wanted, in place of the inputs'."""
    baselines: Operands | None
    """One for each input: where integrated gradients start, and what replaces a removed part."""
    rules: Mapping[str | None, LrpOptions] | None
    """They replace the method's in the layers of those names, or under None in all."""
    conditions: Mapping[Node, Iterable[int]] | None
    """For each of these nodes, the only channels that relevance passes through."""


@dataclass(frozen=True, kw_only=True)
class Explained:
    maps: tuple[Array, ...]
    """The relevance of each input, or of each of `nodes`."""
    samples: tuple[Explanation, ...]

    @property
    def relevance(self) -> Array:
        """The first of the maps."""
        return self.maps[0]


class Explaining(Builders):
    def explain(self, inputs: Operands, **options: Unpack[Options]) -> Explained:
        """Says how much each element of the inputs, or of `nodes`, adds to a score.

        The keywords are `nodes`, `baselines`, `rules` and `conditions`, and those that
        `pulsatrix.types.ExplainOptions` lists, such as `method` and `target`.
        """
        call, given, settings = self._request(inputs, options)
        if (nodes := options.get("nodes")) is None:
            maps = self._allocate(given[0][0 : given[1]])
        else:
            maps = self._allocate(self._shapes(given, settings.nodes, len(nodes)))
        samples = _results("px_explanation", given[0][0].shape[0])
        check(lib.px_model_explain(self.c, *given, settings, *call.tensors(maps), *samples))
        return _explained(maps, samples)

    def explain_reply(
        self, inputs: Operands, prompt_length: int, **options: Unpack[Options]
    ) -> Explained:
        """Explains each token after the prompt, in one row of tokens, by the tokens before it.

        The relevance and `samples` have a row for each token of the reply.
        """
        _call, given, settings = self._request(inputs, options)
        length = given[0][0].shape[1]
        shape = [min(max(length - prompt_length, 0), length), length]
        maps, samples = (
            Tensor.zeros(shape, self._result_dtype(), device=self.device),
            _results("px_explanation", shape[0]),
        )
        check(lib.px_model_explain_reply(self.c, *given, prompt_length, settings, maps.c, *samples))
        return _explained([maps], samples)

    def score_explanation(
        self, inputs: Operands, relevance: Operand, **options: Unpack[Options]
    ) -> tuple[Faithfulness, ...]:
        """How faithful each sample's map of the first input, or of the input `nodes[0]`, is.

        Give the options of the explanation, since they define the score.
        """
        call, given, settings = self._request(inputs, options)
        results, count = _results("px_faithfulness", given[0][0].shape[0])
        arguments = *given, settings, call.tensor(relevance), results, count
        check(lib.px_model_score_explanation(self.c, *arguments))
        return tuple(read(Faithfulness, results + row) for row in range(count))

    def write_report(
        self,
        inputs: Operands,
        path: FilePath,
        *,
        methods: Sequence[ExplainMethod] = (),
        title: str | None = None,
        tokenizer: Tokenizer | None = None,
        names: Sequence[str] = (),
        prompt_length: int = 0,
        **options: Unpack[Options],
    ) -> None:
        """Writes an HTML page with each sample's top classes, its maps and their faithfulness.

        `tokenizer` gives the text of tokens, and `names` name the positions of any other input.
        With a `prompt_length`, each token after the prompt is explained.
        """
        call, given, settings = self._request(inputs, options)
        report = call.struct("px_report_options", {"title": title, "prompt_length": prompt_length})
        chosen = [constant("px_explain_method", method) for method in methods]
        report.methods = call.keep(ffi.new("px_explain_method[]", chosen))
        report.method_count = len(chosen)
        report.tokenizer = tokenizer.c if tokenizer else ffi.NULL
        report.names, report.name_count = call.texts(names)
        check(lib.px_model_write_report(self.c, *given, settings, report, file_path(path)))

    def _request(self, inputs: Operands, options: Options) -> tuple[Call, tuple[Any, int], Any]:
        """The inputs and the options for C, after the call that keeps them."""
        call, own = Call(self.device), ("nodes", "baselines", "rules", "conditions")
        plain = {name: value for name, value in options.items() if name not in own}
        settings, given = call.struct("px_explain_options", plain), call.tensors(inputs)
        if (nodes := options.get("nodes")) is not None:
            if not nodes:
                raise ArgumentError("nodes is empty")
            settings.nodes, _ = call.nodes(nodes)
        if (baselines := options.get("baselines")) is not None:
            settings.baselines = call.as_many("baselines", baselines, given[1])
        if rules := options.get("rules"):
            for layer, rule in rules.items():
                if not isinstance(layer, str | None) or not isinstance(rule, Mapping):
                    raise TypeError(
                        "rules must map the names of layers to options, as in "
                        f'{{"hidden": {{"rule": "gamma"}}}}, but it maps {layer!r} to {rule!r}'
                    )
            settings.layers, settings.rule_count = call.texts(list(rules))
            structs = [call.struct("px_lrp_options", rule) for rule in rules.values()]
            settings.rules = call.keep(ffi.new("px_lrp_options *[]", structs))
        pairs = []
        for node, channels in (options.get("conditions") or {}).items():
            if not (passing := [(node, int(channel)) for channel in channels]):
                raise ArgumentError(f"the condition on {node!r} has no channel")
            pairs += passing
        settings.condition_nodes, settings.condition_count = call.nodes([own[0] for own in pairs])
        settings.condition_channels = call.keep(ffi.new("int64_t[]", [own[1] for own in pairs]))
        return call, given, settings


def _results(struct: str, count: int) -> tuple[Any, int]:
    array = ffi.new(f"{struct}[]", max(count, 1))
    array[0].struct_size = ffi.sizeof(struct)
    return array, count


def _explained(maps: Iterable[Tensor], samples: tuple[Any, int]) -> Explained:
    return Explained(
        maps=tuple(each.numpy() for each in maps),
        samples=tuple(read(Explanation, samples[0] + row) for row in range(samples[1])),
    )
