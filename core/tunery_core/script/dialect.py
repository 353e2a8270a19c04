"""Rewrites a function, in any dialect of TVMScript, to the one that today's parser reads.

Whatever has no bearing on the result goes: docstrings, block names and attributes, and `T.reads` and
`T.writes`, which give wrong schedules when stale, and which the parser infers.
"""

import ast
import itertools
import sys
from collections import Counter

from tunery_core.script.allowlist import DTYPES, callee
from tunery_core.script.symbols import declared_symbols

# The message of every assertion.
ASSERTED = "asserted"
_RENAMED = {"block": "sblock", "block_attr": "sblock_attr", "power": "pow", "boolean": "bool"}
_DROPPED = {"reads", "writes", "sblock_attr", "preflattened_buffer", "func_name", "func_attr"}
_DECLARATIONS = {"match_buffer", "alloc_buffer", "sblock_alloc_buffer", "var", "meta_var", "handle"}


def modernize(function: ast.FunctionDef, namespace: str) -> None:
    constants = _constant_buffers(function, namespace)
    for block in (node for node in ast.walk(function) if isinstance(node, ast.With)):
        _drop_declarations_for_regions(block, namespace)
    _Modernizer(function, namespace).visit(function)
    function.returns = None
    function.decorator_list = [ast.parse(f"{namespace}.prim_func(s_tir=True)", mode="eval").body]
    _allocate_in_block(function.body)
    if constants:
        attribute = ast.parse(f"{namespace}.func_attr({{'layout_free_buffers': {constants}}})").body[0]
        function.body.insert(0, ast.copy_location(attribute, function))


def is_sequence_mark(call: ast.Call, namespace: str) -> bool:
    """TOPI's scatters begin with an attribute that only groups their loops."""
    texts = [node.value for node in ast.walk(call) if isinstance(node, ast.Constant) and node.value != 0]
    return callee(call, namespace) == "attr" and texts == ["pragma_scope", "seq"]


def _drop_declarations_for_regions(block: ast.With, namespace: str) -> None:
    """Where `T.reads` names what the block itself defines, TVM prints a declaration that it can't parse."""
    calls = [callee(s.value, namespace) if isinstance(s, ast.Expr | ast.Assign) else None for s in block.body]
    last = max((at for at, name in enumerate(calls) if name in ("reads", "writes")), default=0)
    later = {name for s in block.body[last:] for node in ast.walk(s) for name in _assigned_name(node)}
    for at, statement in enumerate(block.body[:last]):
        declared = (
            _assigned_name(statement) if calls[at] == "Buffer" else declared_symbols(statement, namespace)
        )
        if declared and later.issuperset(declared):
            block.body[at] = ast.copy_location(ast.Pass(), statement)


def _allocate_in_block(body: list[ast.stmt]) -> None:
    for statement in body:
        match statement:
            case ast.Assign(value=ast.Call(func=ast.Attribute(attr="alloc_buffer") as allocate)):
                allocate.attr = "sblock_alloc_buffer"


def _constant_buffers(function: ast.FunctionDef, namespace: str) -> list[int]:
    """The one function attribute that matters: which parameters the caller promises are constant."""
    found: set[int] = set()
    for call in ast.walk(function):
        if callee(call, namespace) == "func_attr":
            for attributes in (node for node in ast.walk(call) if isinstance(node, ast.Dict)):
                for name, value in zip(attributes.keys, attributes.values, strict=True):
                    if isinstance(name, ast.Constant) and name.value == "layout_free_buffers":
                        numbers = (n.value for n in ast.walk(value) if isinstance(n, ast.Constant))
                        found |= {number for number in numbers if isinstance(number, int)}
    return sorted(found & set(range(len(function.args.args))))


class _Modernizer(ast.NodeTransformer):
    def __init__(self, function: ast.FunctionDef, namespace: str) -> None:
        self.namespace = namespace
        self.blocks = 0
        self.reassigned = _reassigned(function)
        lets = (n for n in ast.walk(function) if isinstance(n, ast.Call) and callee(n, namespace) == "let")
        firsts = (let.args[0] for let in lets if len(let.args) == 2)
        self.let_bound = {first.id for first in firsts if isinstance(first, ast.Name)}

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        node.attr = _RENAMED.get(node.attr, node.attr)
        return self.generic_visit(node)

    def visit_With(self, node: ast.With) -> ast.AST | list[ast.stmt]:
        name = callee(node.items[0].context_expr, self.namespace)
        if name == "block":
            _allocate_in_block(node.body)
        self.generic_visit(node)
        match name, node.items:
            case ("LetStmt", [ast.withitem(ast.Call(args=[value]), ast.Name(id=named))]) | (
                "let",
                [ast.withitem(ast.Call(args=[ast.Name(id=named), value]))],
            ):
                binding = ast.AnnAssign(ast.Name(named, ast.Store()), self._member("let"), value, simple=1)
                return [ast.copy_location(binding, node), *node.body]
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        match node.target:
            # Today a grid of one loop gives its variable alone.
            case ast.Tuple(elts=[only]):
                node.target = only
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        pairs = zip(node.ops, itertools.pairwise([node.left, *node.comparators]), strict=True)
        links: list[ast.expr] = [ast.Compare(left, [op], [right]) for op, (left, right) in pairs]
        return node if len(links) == 1 else ast.copy_location(ast.BoolOp(ast.And(), links), node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        match node.value:
            case ast.Attribute(attr="Buffer"):
                arguments = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
                return ast.copy_location(ast.Call(node.value, arguments, []), node)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = callee(node, self.namespace)
        match name, [*node.args, *(keyword.value for keyword in node.keywords)]:
            case ("var", [ast.Constant(value=dtype)]) | (
                "Var" | "SizeVar",
                [_, ast.Constant(value=dtype)],
            ) if dtype in DTYPES:
                return ast.copy_location(ast.Call(self._member(str(dtype)), [], []), node)
            # Some releases print the lowest float with no point, and today's parser takes no integer so long.
            case (
                ("float16" | "bfloat16" | "float32" | "float64"),
                [(ast.Constant() as number) | ast.UnaryOp(operand=ast.Constant() as number)],
            ) if isinstance(number.value, int) and 2**63 <= number.value <= sys.float_info.max:
                number.value = float(number.value)
            case "alloc_local", _:
                node.func, name = self._member("alloc_buffer"), "alloc_buffer"
                node.keywords.append(ast.keyword("scope", ast.Constant("local")))
            case "reinterpret", [value, ast.Constant(value=str()) as result]:
                node.args, node.keywords = [result, value], []
            case "let", [ast.Name() as named, value, body]:
                where = ast.keyword("where", ast.Dict([named], [value]))
                return ast.copy_location(ast.Call(self._member("Let"), [body], [where]), node)
        ignored = {"is_size_var", "align", "offset_factor", "annotations"}
        if name == "sblock":
            self.blocks += 1
            node.args, node.keywords = [ast.Constant(f"block{self.blocks}")], []
        elif name not in _DECLARATIONS | {"Buffer", "cast", "Cast", "var", "reinterpret"} and node.args:
            # Older printers gave each intrinsic its result type.
            ignored.add("dtype")
        node.keywords = [keyword for keyword in node.keywords if keyword.arg not in ignored]
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.value, ast.Constant) or callee(node.value, self.namespace) in _DROPPED:
            return ast.copy_location(ast.Pass(), node)
        match node.value:
            case ast.Call() if is_sequence_mark(node.value, self.namespace):
                return ast.copy_location(ast.Pass(), node)
            case ast.Call(args=[test, *_]) if callee(node.value, self.namespace) == "Assert":
                return ast.copy_location(ast.Assert(test, ast.Constant(ASSERTED)), node)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        node.msg = ast.Constant(ASSERTED)
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        match node.targets:
            case [ast.Tuple(elts=[only])] if callee(node.value, self.namespace) == "axis.remap":
                node.targets = [only]
            # The `with T.let(x, e)` that follows declares it anew.
            case [ast.Name(id=name)] if name in self.let_bound and declared_symbols(node, self.namespace):
                return ast.copy_location(ast.Pass(), node)
            case [ast.Name() as target] if self._is_let(target, node.value):
                return ast.copy_location(
                    ast.AnnAssign(target, self._member("let"), node.value, simple=1), node
                )
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.AnnAssign(target=ast.Name() as target, annotation=ast.Attribute(attr=dtype)) if (
                dtype != "let" and node.value and self._is_let(target, node.value)
            ):
                # A typed variable converts its value, and `T.let` doesn't.
                if isinstance(node.value, ast.Constant):
                    node.value = ast.Call(node.annotation, [node.value], [])
                else:
                    node.value = ast.Call(self._member("cast"), [node.value, ast.Constant(dtype)], [])
                node.annotation = self._member("let")
        return node

    def _is_let(self, target: ast.Name, value: ast.expr) -> bool:
        """Today's parser makes `x = e` a mutable scalar in memory, which no schedule can see through."""
        name = callee(value, self.namespace) or ""
        declares = name in _DECLARATIONS or name.startswith("axis.")
        is_symbol = isinstance(value, ast.Call) and not value.args
        return not (target.id in self.reassigned or declares or is_symbol or isinstance(value, ast.Tuple))

    def _member(self, name: str) -> ast.expr:
        return ast.Attribute(ast.Name(self.namespace, ast.Load()), name, ast.Load())


def _reassigned(function: ast.FunctionDef) -> set[str]:
    """Names that are assigned again while an earlier assignment is in scope."""
    found: set[str] = set()
    for node in ast.walk(function):
        for body in (getattr(node, field, None) for field in ("body", "orelse")):
            if isinstance(body, list):
                inside = Counter(name for s in body for part in ast.walk(s) for name in _assigned_name(part))
                found |= {
                    name for statement in body for name in _assigned_name(statement) if inside[name] > 1
                }
    return found


def _assigned_name(node: ast.AST) -> list[str]:
    match node:
        case ast.Assign(targets=[ast.Name(id=name)]):
            return [name]
        case ast.AnnAssign(target=ast.Name(id=name)) | ast.AugAssign(target=ast.Name(id=name)):
            return [name]
    return []
