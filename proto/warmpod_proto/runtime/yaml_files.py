"""YAML files that people write, read as nodes so that an error can name its line."""

from pathlib import Path

import yaml

from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.text_files import decode_text
from warmpod_proto.runtime.watched_files import read_bytes


def key_of(node: yaml.Node) -> str:
    return str(node.value).strip().removeprefix("--").replace("_", "-").lower()


def read_entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        # A no-break space comes from pasting a web page. It looks like a space, and no option has a use for one.
        text = decode_text(read_bytes(path)).replace("\u00a0", " ")
        # Nodes, not values: they have line numbers, and keep `no` and `1.10` as they were typed.
        documents = [node for node in yaml.compose_all(text, yaml.SafeLoader) if not is_null(node)]
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, UnicodeError, RecursionError) as error:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 YAML: {str(error).splitlines()[0]}") from None
    if not documents:
        return []
    if len(documents) > 1:
        raise UsageError(f"{path}, line {documents[1].start_mark.line + 1}: expected one YAML document")
    if not isinstance(documents[0], yaml.MappingNode):
        raise UsageError(f"{path}: expected `key: value` lines, with a space after each colon")
    return list(documents[0].value)


def is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"
