//! Puts a graph's nodes in columns, with callers left of what they call.
//!
//! The result depends on the edges and their order alone, so a live graph keeps still.

/// Passes over the columns, in which each node moves towards its neighbours.
const SWEEPS: usize = 4;

/// A column, and a row in it. A short column is centred, so a row may be a half.
pub type Place = (usize, f64);

pub struct Layout {
    pub nodes: Vec<Place>,
    /// For each edge, its places from left to right. It has one to itself in each column that it
    /// crosses, so it passes behind no node.
    pub routes: Vec<Vec<Place>>,
    pub columns: usize,
    pub rows: usize,
}

pub fn layout(nodes: usize, edges: &[(usize, usize)]) -> Layout {
    let mut column_of = columns(nodes, edges);
    let route = |&(from, to): &(usize, usize)| {
        let (left, right) = if column_of[from] <= column_of[to] { (from, to) } else { (to, from) };
        let first_new = column_of.len();
        let crossed = column_of[left] + 1..column_of[right];
        column_of.extend(crossed);
        Vec::from_iter([left].into_iter().chain(first_new..column_of.len()).chain([right]))
    };
    let routes: Vec<_> = edges.iter().map(route).collect();

    let mut columns = vec![Vec::new(); column_of.iter().max().map_or(0, |last| last + 1)];
    for (node, &column) in column_of.iter().enumerate() {
        columns[column].push(node);
    }
    let rows = columns.iter().map(Vec::len).max().unwrap_or(0);
    let row_of = order(&mut columns, &routes, rows, column_of.len());
    let place = |node: usize| (column_of[node], row_of[node]);
    Layout {
        nodes: (0..nodes).map(place).collect(),
        routes: routes.into_iter().map(|route| route.into_iter().map(place).collect()).collect(),
        columns: columns.len(),
        rows,
    }
}

/// Takes the node with the fewest callers left, again and again. That breaks cycles too.
fn columns(nodes: usize, edges: &[(usize, usize)]) -> Vec<usize> {
    let edges: Vec<_> = edges.iter().copied().filter(|(from, to)| from != to).collect();
    let mut column_of = vec![0; nodes];
    let mut waiting = Vec::from_iter(0..nodes);
    let mut callers_left = vec![0_usize; nodes];
    for &(_, to) in edges.iter() {
        callers_left[to] += 1;
    }
    let is_source: Vec<_> = callers_left.iter().map(|callers| *callers == 0).collect();
    // In a cycle, the node that something outside it calls comes first.
    while let Some(next) =
        waiting.iter().copied().min_by_key(|&node| (callers_left[node] > 0, column_of[node] == 0))
    {
        waiting.retain(|&node| node != next);
        for &(from, to) in edges.iter().filter(|(from, to)| *from == next || *to == next) {
            let other = if from == next { to } else { from };
            if waiting.contains(&other) {
                column_of[other] = column_of[other].max(column_of[next] + 1);
                callers_left[other] -= usize::from(from == next);
            }
        }
    }
    // A node that nobody calls stands next to what it calls.
    for node in (0..nodes).filter(|&node| is_source[node]) {
        let called = edges.iter().filter(|(from, _)| *from == node);
        column_of[node] = called.map(|&(_, to)| column_of[to] - 1).min().unwrap_or(0);
    }
    column_of
}

/// Sorts each column by the mean row of its nodes' neighbours, which undoes most crossings.
fn order(columns: &mut [Vec<usize>], routes: &[Vec<usize>], rows: usize, nodes: usize) -> Vec<f64> {
    let mut neighbours = [vec![Vec::new(); nodes], vec![Vec::new(); nodes]];
    for hop in routes.iter().flat_map(|route| route.windows(2)).filter(|hop| hop[0] != hop[1]) {
        neighbours[0][hop[1]].push(hop[0]);
        neighbours[1][hop[0]].push(hop[1]);
    }
    let mut row_of = vec![0.0; nodes];
    for sweep in 0..=SWEEPS {
        let neighbours = &neighbours[sweep % 2];
        let count = columns.len();
        for step in 0..count {
            let column = &mut columns[if sweep % 2 == 0 { step } else { count - 1 - step }];
            let pull = |node: usize| match &neighbours[node][..] {
                [] => row_of[node],
                near => {
                    near.iter().map(|&neighbour| row_of[neighbour]).sum::<f64>() / near.len() as f64
                }
            };
            column.sort_by(|&a, &b| pull(a).total_cmp(&pull(b)));
            let top = (rows - column.len()) as f64 / 2.0;
            for (row, &node) in column.iter().enumerate() {
                row_of[node] = top + row as f64;
            }
        }
    }
    row_of
}
