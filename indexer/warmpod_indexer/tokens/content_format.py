"""Tells from a template's syntax tree whether it wants a message's content as a list of parts, or as one text."""

from collections.abc import Collection

from jinja2 import nodes


def loops_over_content(tree: nodes.Template) -> bool:
    """vLLM's rule. It settles for one text as soon as it meets a target that is not a plain variable."""
    lists: set[str] = set()
    aliases = {"messages"}
    while aliases:
        lists |= aliases
        targets = [node.target for node in tree.find_all(nodes.Assign) if _names(node.node, lists)]
        if (names := _variables(targets)) is None:
            return False
        aliases = names - lists
    loops = list(tree.find_all(nodes.For))
    if (messages := _variables([loop.target for loop in loops if _names(loop.iter, lists)])) is None:
        return False
    parameters = _content_parameters(tree, messages)
    for loop in loops:
        if _content_owner(loop.iter) in messages or (
            isinstance(loop.iter, nodes.Name) and loop.iter.name in parameters.get(id(loop), {"content"})
        ):
            return isinstance(loop.target, nodes.Name)
    return False


def content_loops(tree: nodes.Template) -> set[str]:
    """The variables whose `content` some loop runs over."""
    return set(filter(None, (_content_owner(loop.iter) for loop in tree.find_all(nodes.For))))


def _content_owner(node: nodes.Node) -> str | None:
    """`x` of `x.content` and `x['content']`."""
    match _unwrapped(node):
        case nodes.Getattr(node=nodes.Name(name=name), attr="content"):
            return name
        case nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Const(value="content")):
            return name
    return None


def _content_parameters(tree: nodes.Template, messages: Collection[str]) -> dict[int, set[str]]:
    """For each loop in a macro, by its `id`: the macro's parameters that some call passes a message's content to."""
    by_loop: dict[int, set[str]] = {}
    for macro in tree.find_all(nodes.Macro):
        parameters = set()
        for call in tree.find_all(nodes.Call):
            if isinstance(call.node, nodes.Name) and call.node.name == macro.name:
                passed = [*zip((name.name for name in macro.args), call.args, strict=False)]
                passed += [(keyword.key, keyword.value) for keyword in call.kwargs]
                parameters |= {name for name, value in passed if _content_owner(value) in messages}
        by_loop |= {id(loop): parameters for loop in macro.find_all(nodes.For)}
    return by_loop


def _variables(targets: list[nodes.Expr] | list[nodes.Node]) -> set[str] | None:
    names = [target.name for target in targets if isinstance(target, nodes.Name)]
    return set(names) if len(names) == len(targets) else None


def _unwrapped(node: nodes.Node | None) -> nodes.Node | None:
    """`x` of `x | filter`, `x is test` and `x[1:]`."""
    while isinstance(node, nodes.Filter | nodes.Test) or (
        isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
    ):
        node = node.node
    return node


def _names(node: nodes.Node, names: Collection[str]) -> bool:
    return isinstance(inner := _unwrapped(node), nodes.Name) and inner.name in names
