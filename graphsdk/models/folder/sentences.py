"""Reading the files of sentence-transformers, which say how hidden states become one vector for each text."""

import dataclasses
import typing
import warnings
from typing import NamedTuple

from graphsdk.errors import FileError, ModelError
from graphsdk.ir import dims, dtypes
from graphsdk.models.checkpoint import DenseLayer, Pooling, SentenceSettings
from graphsdk.models.folder.files import ModelFiles, is_within_folder
from graphsdk.models.folder.weights import SINGLE_FILE, load_files
from graphsdk.models.pooling import ACTIVATIONS
from graphsdk.models.settings import Settings

_MODULE_LIST = "modules.json"
# The first of these that exists holds the transformer module's settings.
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# The older layout has a flag for each mode. Their results are concatenated in this order.
_POOLING_FLAGS: dict[str, Pooling] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ON_THE_POOLED_VECTOR = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}


class Module(NamedTuple):
    """One entry of modules.json: a step from the text to its vector."""

    kind: str  # the name of a class of sentence-transformers, such as Pooling, or the whole path of another class
    files: ModelFiles


def read_modules(files: ModelFiles) -> list[Module]:
    """Return the modules in the order in which they run. A folder without modules.json has none."""
    if not files.has(_MODULE_LIST):
        return []
    entries = files.json(_MODULE_LIST)
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
        raise FileError(f"{files.path(_MODULE_LIST)} must hold a JSON list of objects, one for each module")
    modules = []
    for entry in entries:
        settings = Settings(entry, files.model, _MODULE_LIST)
        kind = settings.get("type", str)
        path = settings.get("path", str)
        if not is_within_folder(path):
            raise settings.invalid("path", "a directory in the model's own folder")
        settings.warn_of_unread({"idx", "name", "kwargs"})
        if kind.startswith("sentence_transformers."):  # The paths of its classes have changed between versions.
            kind = kind.rpartition(".")[2]
        modules.append(Module(kind, files.subdirectory(path)))
    return modules


def transformer_files(files: ModelFiles, modules: list[Module]) -> ModelFiles:
    """Return the directory that holds config.json, the weights and the tokenizer."""
    if not modules:
        return files
    if modules[0].kind != "Transformer":
        raise _unsupported_module(modules[0])
    if modules[0].files != files:
        modules[0].files.fetch_small_files()
    return modules[0].files


def read_sentence_settings(files: ModelFiles, modules: list[Module], width: int) -> SentenceSettings:
    """Read all modules' settings. `width` is the size of the transformer's hidden states."""
    if not modules:
        if files.has(_TRANSFORMER_FILES[0]):
            warnings.warn(
                f"{files.model} has {_TRANSFORMER_FILES[0]} but no {_MODULE_LIST}, so it is taken for a plain BERT "
                "model, with mean pooling; get the whole folder",
                stacklevel=2,
            )
        return SentenceSettings()
    prompt, truncate_dim = _read_model_settings(files)
    # Dropout does nothing outside training.
    transformer, *later = (module for module in modules if module.kind != "Dropout")
    max_length, lower_case = _read_transformer(transformer.files)
    if not later:
        raise ModelError(f"{files.model}: {_MODULE_LIST} lists no Pooling module, so the model gives no embeddings")
    if later[0].kind != "Pooling":
        raise _unsupported_module(later[0])
    modes, include_prompt = _read_pooling(later[0].files)
    result = SentenceSettings(
        pooling=modes,
        max_length=max_length,
        normalize=False,
        lower_case=lower_case,
        prompt=prompt,
        include_prompt=include_prompt,
        truncate_dim=truncate_dim,
    )
    width *= len(modes)
    for module in later[1:]:
        if module.kind == "Dense" and not result.normalize:
            layer = _read_dense(module.files, width)
            width = layer.weight.shape[0]
            result = dataclasses.replace(result, dense=(*result.dense, layer))
        elif module.kind == "Normalize":
            _check_normalize(module.files, transformer.files)
            result = dataclasses.replace(result, normalize=True)
        else:
            raise _unsupported_module(module)
    return result


def _unsupported_module(module: Module) -> ModelError:
    return ModelError(
        f"{module.files.model}: the module {module.kind:.100} in {_MODULE_LIST} is not implemented in that place; "
        "graphsdk supports Transformer, Pooling, any number of Dense, and Normalize, in this order"
    )


def _read_model_settings(files: ModelFiles) -> tuple[str, int | None]:
    """Return the default prompt, and the number of dimensions to keep."""
    settings = files.settings("config_sentence_transformers.json")
    settings.refuse(model_type="SentenceTransformer")
    prompts = settings.section("prompts")
    name = settings.get("default_prompt_name", str, None)
    # sentence-transformers has these two in every model, empty unless the file gives them.
    if name is not None and name not in (*prompts.values, "query", "document"):
        raise settings.invalid("default_prompt_name", "the name of one of its prompts")
    truncate_dim = settings.get("truncate_dim", int, None)
    settings.warn_of_unread({"__version__", "requirements", "similarity_fn_name"})
    prompt = "" if name is None else prompts.get(name, str, "")
    return prompt, truncate_dim


def _read_transformer(files: ModelFiles) -> tuple[int | None, bool]:
    """Return the largest number of tokens in a text, and whether texts are put in lower case."""
    existing = [name for name in _TRANSFORMER_FILES if files.has(name)]
    settings = files.settings(existing[0] if existing else _TRANSFORMER_FILES[0])
    settings.refuse(
        transformer_task="feature-extraction",
        modality_config={"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
        module_output_name="token_embeddings",
        tokenizer_name_or_path=None,
        # Each of these overrides other files.
        config_args=None,
        config_kwargs=None,
        model_args=None,
        model_kwargs=None,
        processing_kwargs=None,
        processor_kwargs=None,
        tokenizer_args=None,
    )
    max_length = settings.get("max_seq_length", int, None) or _tokenizer_limit(files)
    lower_case = settings.get("do_lower_case", bool, False)
    # The last three count only for texts that the caller marks as queries or documents.
    settings.warn_of_unread({"backend", "unpad_inputs", "document_length", "query_expansion", "query_length"})
    return max_length, lower_case


def _tokenizer_limit(files: ModelFiles) -> int | None:
    """Return the tokenizer's limit on a text's length. Newer folders have it in place of max_seq_length."""
    settings = files.settings("tokenizer_config.json")
    key = "model_max_length" if "model_max_length" in settings.values else "max_len"
    value = settings.raw(key)
    is_unlimited = type(value) in (int, float) and value > 1e9  # transformers writes 1e30 for no limit.
    if value is None or is_unlimited:
        return None
    return int(settings.get(key, int))


def _read_pooling(files: ModelFiles) -> tuple[tuple[Pooling, ...], bool]:
    """Return the pooling modes, and whether the prompt's tokens are included."""
    settings = files.settings("config.json", required=True)
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag, bool, False)]
    named = settings.raw("pooling_mode")
    if named is None:
        named = flagged or "mean"
    modes = named if isinstance(named, list) else [named]
    known = typing.get_args(Pooling)
    if not 0 < len(modes) <= len(known) or any(mode not in known for mode in modes):
        raise settings.unsupported("pooling_mode", named, ", ".join(known))
    include_prompt = settings.get("include_prompt", bool, True)
    settings.warn_of_unread({"embedding_dimension", "word_embedding_dimension"})
    return tuple(modes), include_prompt


def _read_dense(files: ModelFiles, inputs: int) -> DenseLayer:
    """Read a Dense module that takes vectors of the width `inputs`."""
    settings = files.settings("config.json", required=True)
    settings.refuse(use_residual=False, **_ON_THE_POOLED_VECTOR)
    if settings.get("in_features", int) != inputs:
        raise settings.invalid("in_features", f"{inputs}, the width of the module before it")
    outputs = settings.get("out_features", int)
    function = settings.get("activation_function", str, "torch.nn.Tanh")
    activation = function.rpartition(".")[2]
    if not function.startswith("torch.nn.") or activation not in ACTIVATIONS:
        raise settings.unsupported("activation_function", function, f"torch.nn's {', '.join(ACTIVATIONS)}")
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (outputs, inputs)}
    if settings.get("bias", bool, True):
        shapes["linear.bias"] = (outputs,)
    settings.warn_of_unread()
    tensors = load_files(files, [SINGLE_FILE])
    stored_shapes = {name: tensor.shape for name, tensor in tensors.items()}
    are_floats = all(tensor.dtype in dtypes.FLOATS for tensor in tensors.values())
    if stored_shapes != shapes or not are_floats:
        wanted = " and ".join(f"{name} {dims.show(shape)}" for name, shape in shapes.items())
        raise ModelError(
            f"{files.model}: {settings.place} calls for exactly {wanted}, in floats, "
            f"but {files.place(SINGLE_FILE)} holds something else; get the model again"
        )
    return DenseLayer(
        name=str(files.directory),
        weight=tensors["linear.weight"],
        bias=tensors.get("linear.bias"),
        activation=activation,
    )


def _check_normalize(files: ModelFiles, transformer: ModelFiles) -> None:
    # The module may have no directory of its own. The config.json there is then the transformer's.
    if files != transformer:
        settings = files.settings("config.json")
        settings.refuse(**_ON_THE_POOLED_VECTOR)
        settings.warn_of_unread()
