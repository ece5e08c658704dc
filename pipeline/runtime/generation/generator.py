"""What `Model.generate` and `Model.stream` do."""

from collections.abc import Mapping
from typing import Any

from pipeline.errors import UsageError
from pipeline.runtime.generation.answers import AnswerStream, Pieces
from pipeline.runtime.generation.completing import ArrayCompleter, Completer
from pipeline.runtime.generation.options import Options, options_from
from pipeline.runtime.generation.steps import Decoder
from pipeline.runtime.generation.transcribing import Transcriber


class Generator:
    """Any number of threads may use it."""

    def __init__(self, decoder: Decoder) -> None:
        self._defaults, encoder = decoder.generation.defaults, decoder.encoder
        self.reads_tokens = not encoder or any(spec.name == "input_ids" for spec in encoder.inputs)
        kind = Completer if self.reads_tokens else ArrayCompleter
        self._engine = Transcriber(decoder) if decoder.generation.speech else kind(decoder)

    def generate(self, prompt: Any, inputs: Any, keywords: Mapping[str, Any]) -> Any:
        source, options = self.check_source(prompt, inputs), self._options(keywords)
        if (batch := self._engine.as_batch(source)) is not None:
            return self._engine.answers(batch, options)
        return AnswerStream(self._engine.pieces(source, options)).answer

    def stream(self, prompt: Any, inputs: Any, keywords: Mapping[str, Any]) -> AnswerStream:
        self._engine.vocabulary.require_tokenizer("a stream of text")
        return AnswerStream(self.pieces(self.check_source(prompt, inputs), keywords))

    def pieces(self, source: Any, keywords: Mapping[str, Any]) -> Pieces:
        if self._engine.as_batch(source) is not None:
            raise UsageError("a stream takes one prompt.\nGive a batch to generate.")
        return self._engine.pieces(source, self._options(keywords))

    def _options(self, keywords: Mapping[str, Any]) -> Options:
        options = options_from(keywords, self._defaults)
        if keywords.get("stop"):
            self._engine.vocabulary.require_tokenizer("a stop string")
        return options

    def check_source(self, prompt: Any, inputs: Any) -> Any:
        """Returns whichever of the two is given."""
        if self.reads_tokens and (prompt is None or inputs is not None):
            raise UsageError("the model reads text.\nGive it a prompt (--prompt), and no inputs.")
        if (prompt is None) == (inputs is None):
            raise UsageError("the model reads no text.\nGive it a file (--inputs), and no prompt.")
        return inputs if prompt is None else prompt
