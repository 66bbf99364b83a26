"""The Python that a card shows. Each runs in the variant's folder and prints a greedy answer."""

from dataclasses import dataclass

_GREEDY = "greedy = dict(do_sample=False, repetition_penalty=1.0)  # whatever the model asks for"
_PIPELINE = 'pipeline = openvino_genai.LLMPipeline(".", "CPU", INFERENCE_PRECISION_HINT="f32")'
_ENDING = "greedy |= dict(eos_token_id={0}, stop_token_ids={{{0}}})"
_OWN_TOKENIZER = 'tokenizer = AutoTokenizer.from_pretrained(".")'


@dataclass(frozen=True)
class Snippets:
    is_chat: bool  # then the prompt goes through the chat template
    has_tokenizer: bool  # whether the GenAI library's own tokenizer passed its check
    stand_in: int | None  # for the end token of a model that has none

    @property
    def prompt(self) -> str:
        """Quoted, for Python and for a shell."""
        return '"What is the capital of France?"' if self.is_chat else '"The capital of France is"'

    def command(self, flags: str) -> str:
        raw = "" if self.is_chat else "--raw"
        return " ".join(filter(None, ("assay generate .", self.prompt, raw, flags)))

    def assay(self, arguments: str = "") -> str:
        raw = "" if self.is_chat else ", raw=True"
        return _lines(
            "import assay\n",
            f'model = assay.load("."{arguments and ", "}{arguments})',
            f"answer = model.generate({self.prompt}, assay.Options(max_new_tokens=16){raw})",
            "print(answer.text)",
        )

    def transformers(self, dtype: str) -> str:
        return _lines(
            "from transformers import AutoModelForCausalLM, AutoTokenizer\n",
            f'model = AutoModelForCausalLM.from_pretrained(".", dtype="{dtype}")',
            self._encoding(', return_tensors="pt"'),
            _GREEDY,
            "mask = prompt.new_ones(prompt.shape)",
            "tokens = model.generate(prompt, attention_mask=mask, max_new_tokens=16, **greedy)",
            "print(tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True))",
        )

    def onnx_genai(self) -> str:
        imports, skip = ["import onnxruntime_genai as og"], ""
        if not self.has_tokenizer:
            imports.append("from transformers import AutoTokenizer")
            encoding, skip = [self._encoding()], ", skip_special_tokens=True"
        elif self.is_chat:
            imports.insert(0, "import json\n")
            encoding = [
                "tokenizer = og.Tokenizer(model)",
                self._messages,
                "prompt = tokenizer.encode(tokenizer.apply_chat_template(json.dumps(messages)))",
            ]
        else:
            encoding = [
                "tokenizer = og.Tokenizer(model)",
                'tokenizer.update_options(add_special_tokens="true")  # for any start token',
                f"prompt = tokenizer.encode({self.prompt})",
            ]
        return _lines(
            *imports,
            '\nmodel = og.Model(".")',
            *encoding,
            "settings = og.GeneratorParams(model)",
            "settings.set_search_options(max_length=len(prompt) + 16)",
            "generator = og.Generator(model, settings)",
            "generator.append_tokens(prompt)",
            "while not generator.is_done():",
            "    generator.generate_next_token()",
            f"print(tokenizer.decode(generator.get_sequence(0)[len(prompt) :]{skip}))",
        )

    def openvino_genai(self) -> str:
        if self.has_tokenizer:
            return _lines(
                "import openvino_genai\n",
                _PIPELINE,
                _GREEDY,
                f"settings = dict(max_new_tokens=16, apply_chat_template={self.is_chat}, **greedy)",
                f"print(pipeline.generate({self.prompt}, **settings))",
            )
        return _lines(
            "import openvino\nimport openvino_genai\nfrom transformers import AutoTokenizer\n",
            _PIPELINE,
            self._encoding(', return_tensors="np"'),
            _GREEDY,
            *([] if self.stand_in is None else [_ENDING.format(self.stand_in)]),
            "result = pipeline.generate(openvino.Tensor(prompt), max_new_tokens=16, **greedy)",
            "print(tokenizer.decode(result.tokens[0], skip_special_tokens=True))",
        )

    @property
    def _messages(self) -> str:
        return f'messages = [{{"role": "user", "content": {self.prompt}}}]'

    def _encoding(self, tensors: str = "") -> str:
        """With transformers' tokenizer."""
        if not self.is_chat:
            return _lines(_OWN_TOKENIZER, f"prompt = tokenizer({self.prompt}{tensors}).input_ids")
        return _lines(
            _OWN_TOKENIZER,
            self._messages,
            "text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, "
            "tokenize=False)",
            f"prompt = tokenizer(text, add_special_tokens=False{tensors}).input_ids",
        )


def _lines(*lines: str) -> str:
    return "\n".join(lines)
