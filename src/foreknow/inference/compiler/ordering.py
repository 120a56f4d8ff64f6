"""Heuristic variable orders. The size of a circuit can depend exponentially on the order."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

Scopes = Sequence[Sequence[int]]
PseudoTree = tuple[list[int], list[list[int]]]
_MAX_TRACKED_DEGREE = 24
"""The fill-in of a node with more neighbors is not tracked, and the scope of a wider formula is scored only once."""


def _find_root[Item: Hashable](parents: dict[Item, Item], item: Item) -> Item:
    while (parent := parents.get(item, item)) != item:
        parents[item] = item = parents.get(parent, parent)
    return item


def find_components[Item: Hashable](items: Iterable[Item], scopes: Iterable[Sequence[Item]]) -> list[list[Item]]:
    """Return the connected components of the hypergraph whose nodes are `items` and whose edges are `scopes`."""
    parents: dict[Item, Item] = {}
    for scope in scopes:
        for item in scope[1:]:
            parents[_find_root(parents, item)] = _find_root(parents, scope[0])
    groups = defaultdict(list)
    for item in items:
        groups[_find_root(parents, item)].append(item)
    return list(groups.values())


def build_pseudo_tree(order: Sequence[int], scopes: Scopes) -> PseudoTree:
    """Return a tree whose sibling subtrees are independent given their ancestors (Freuder and Quinn 1985).

    The result is the variables in preorder, and the children of each as indices into that preorder.
    """
    positions = {variable: position for position, variable in enumerate(order)}
    successors = defaultdict(list)
    for scope in scopes:
        path = sorted(scope, key=positions.__getitem__)
        for ancestor, descendant in itertools.pairwise(path):
            successors[ancestor].append(descendant)
    subtree_roots: dict[int, int] = {}
    children: dict[int, list[int]] = {variable: [] for variable in order}
    for variable in reversed(order):
        for descendant in successors[variable]:
            if (root := _find_root(subtree_roots, descendant)) != variable:
                subtree_roots[root] = variable
                children[variable].append(root)
    preorder = []
    stack = [order[0]]
    while stack:
        preorder.append(stack.pop())
        stack += reversed(children[preorder[-1]])
    positions = {variable: position for position, variable in enumerate(preorder)}
    return preorder, [[positions[child] for child in children[variable]] for variable in preorder]


def generate_candidate_orders(scopes: Scopes) -> Iterator[list[int]]:
    """Yield variable orders for one connected component, starting with the one that most often succeeds."""
    yield _order_by_min_degree(scopes)
    occurrence_order = list(dict.fromkeys(variable for scope in scopes for variable in scope))
    yield _order_by_connectivity(scopes)
    yield sorted(occurrence_order)
    yield occurrence_order


def _order_by_min_degree(scopes: Scopes) -> list[int]:
    """Eliminate by minimum degree on the incidence graph, in which a wide formula does not form a clique."""
    adjacency: dict[int, set[int]] = defaultdict(set)
    edges: list[tuple[int, ...]] = []
    for formula_index, scope in enumerate(scopes):
        edges += [tuple(scope)] if len(scope) == 2 else [(variable, ~formula_index) for variable in scope]
    for endpoint, other in edges:
        adjacency[endpoint].add(other)
        adjacency[other].add(endpoint)
    # Ties go to the node with the lowest elimination subtree, which keeps the tree shallow.
    depth = dict.fromkeys(adjacency, 0)
    heap = [(len(neighbors), 0, -node) for node, neighbors in adjacency.items()]
    heapq.heapify(heap)
    eliminated = []
    while heap:
        degree, height, node = heapq.heappop(heap)
        node = -node
        if node not in adjacency or (degree, height) != (len(adjacency[node]), depth[node]):
            continue
        neighbors = adjacency.pop(node)
        eliminated.append(node)
        for other in neighbors:
            if degree <= _MAX_TRACKED_DEGREE:
                adjacency[other] |= neighbors
            adjacency[other] -= {node, other}
            depth[other] = max(depth[other], height + 1)
            heapq.heappush(heap, (len(adjacency[other]), depth[other], -other))
    return [node for node in build_pseudo_tree(eliminated[::-1], edges)[0] if node >= 0]


def _order_by_connectivity(scopes: Scopes) -> list[int]:
    """Greedily append the variable most connected to those already ordered, so each formula spans few levels."""
    formulas_by_variable = defaultdict(list)
    for formula_index, scope in enumerate(scopes):
        for variable in scope:
            formulas_by_variable[variable].append(formula_index)
    connectivity = dict.fromkeys(formulas_by_variable, 0.0)
    heap = [(0.0, -len(formula_indices), variable) for variable, formula_indices in formulas_by_variable.items()]
    heapq.heapify(heap)
    order = []
    started_formulas = set()
    while heap:
        variable = heapq.heappop(heap)[2]
        if connectivity.pop(variable, None) is None:
            continue
        order.append(variable)
        for formula_index in formulas_by_variable[variable]:
            if formula_index in started_formulas and len(scopes[formula_index]) > _MAX_TRACKED_DEGREE:
                continue
            started_formulas.add(formula_index)
            for other in scopes[formula_index]:
                if other in connectivity:
                    connectivity[other] += 1 / len(scopes[formula_index])
                    heapq.heappush(heap, (-connectivity[other], -len(formulas_by_variable[other]), other))
    return order
