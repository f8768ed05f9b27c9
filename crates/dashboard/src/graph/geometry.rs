//! Turns a layout's columns and rows into boxes, curves and places for labels.

use super::layout::{Layout, Place};

pub type Point = (f64, f64);

pub const NODE: Point = (196.0, 72.0);
const ROW_PITCH: f64 = NODE.1 + 36.0;
const MARGIN: f64 = 36.0;
/// Columns spread out until the drawing is this wide, within these gaps.
const WIDTH: f64 = 1060.0;
const GAPS: (f64, f64) = (160.0, 340.0);
const ARROW: f64 = 9.0;
/// Between the lines at one side of a node, and from its first to its last.
const PORT_PITCH: f64 = 16.0;
const PORT_SPAN: f64 = NODE.1 - 22.0;
/// The room that a label keeps clear.
const LABEL: Point = (76.0, 30.0);

pub struct Drawing {
    pub size: Point,
    /// The top left corner of each node.
    pub corners: Vec<Point>,
    pub lines: Vec<Line>,
}

pub struct Line {
    pub path: String,
    pub arrow: String,
    pub label: Point,
}

impl Drawing {
    pub fn new(layout: &Layout, edges: &[(usize, usize)]) -> Self {
        let columns = layout.columns as f64;
        let spare = WIDTH - 2.0 * MARGIN - columns * NODE.0;
        let gap = (spare / (columns - 1.0).max(1.0)).clamp(GAPS.0, GAPS.1).round();
        let corner = |(column, row): Place| {
            (MARGIN + (NODE.0 + gap) * column as f64, MARGIN + ROW_PITCH * row)
        };

        let mut lines = Vec::<Line>::new();
        for (index, (&(from, to), route)) in edges.iter().zip(&layout.routes).enumerate() {
            if from == to {
                let earlier = edges[..index].iter().filter(|edge| **edge == (from, to)).count();
                lines.push(Line::round(corner(route[0]), earlier));
                continue;
            }
            let sides = route
                .iter()
                .map(|place| corner(*place))
                .flat_map(|(x, y)| [(x, y + NODE.1 / 2.0), (x + NODE.0, y + NODE.1 / 2.0)]);
            let mut points: Vec<_> = sides.skip(1).take(2 * route.len() - 2).collect();
            let last = points.len() - 1;
            points[0].1 += port(&layout.routes, index, |route| (route[0], route[1]));
            points[last].1 += port(&layout.routes, index, |route| {
                (route[route.len() - 1], route[route.len() - 2])
            });
            let is_backward = layout.nodes[from].0 > layout.nodes[to].0;
            lines.push(Line::along(points, is_backward, &lines));
        }

        let loops = if edges.iter().any(|(from, to)| from == to) { GAPS.0 / 2.0 } else { 0.0 };
        let (x, y) = corner((layout.columns.saturating_sub(1), layout.rows as f64 - 1.0));
        Self {
            size: (x + NODE.0 + loops + MARGIN, y + NODE.1 + MARGIN),
            corners: layout.nodes.iter().map(|place| corner(*place)).collect(),
            lines,
        }
    }
}

/// How far from the middle of a node's side a route meets it. `end` gives a route's node at that
/// end and the place next to it, by whose rows the routes are ordered so that they do not cross.
fn port(routes: &[Vec<Place>], index: usize, end: fn(&[Place]) -> (Place, Place)) -> f64 {
    let (node, next) = end(&routes[index]);
    let ends = routes.iter().map(|route| end(route)).enumerate();
    let others = ends.filter(|(_, (other, beside))| *other == node && *beside != node);
    let others: Vec<_> = others.map(|(number, (_, beside))| (beside.1, number)).collect();
    let above = others.iter().filter(|other| **other < (next.1, index)).count() as f64;
    let gaps = others.len().saturating_sub(1) as f64;
    (PORT_PITCH.min(PORT_SPAN / gaps.max(1.0)) * (above - gaps / 2.0)).round()
}

impl Line {
    fn along(mut points: Vec<Point>, is_backward: bool, earlier: &[Self]) -> Self {
        let (tip, heading) = if is_backward { (0, -1.0) } else { (points.len() - 1, 1.0) };
        let arrow = arrow(points[tip], heading);
        points[tip].0 -= heading * ARROW;
        let curves = points.windows(2).map(|hop| {
            let (x0, y0) = hop[0];
            let (x1, y1) = hop[1];
            let middle = (x0 + x1) / 2.0;
            format!("C{middle} {y0} {middle} {y1} {x1} {y1}")
        });
        let path = format!("M{} {}{}", points[0].0, points[0].1, curves.collect::<String>());

        // A crossed column has room for the label. Else it slides along the curve to a free spot.
        let (from, to) =
            if points.len() > 2 { (points[1], points[2]) } else { (points[0], points[1]) };
        let spots = [0.5, 0.3, 0.7, 0.2, 0.8].map(|share| on_curve(from, to, share));
        let is_free = |(x, y): &Point| {
            earlier.iter().all(|line| {
                (line.label.0 - x).abs() > LABEL.0 || (line.label.1 - y).abs() > LABEL.1
            })
        };
        Self { path, arrow, label: spots.into_iter().find(is_free).unwrap_or(spots[0]) }
    }

    /// A line from a node to itself, drawn below the `earlier` ones of that node.
    fn round((left, top): Point, earlier: usize) -> Self {
        let x = left + NODE.0;
        let y = top + 24.0 * earlier as f64;
        let path = format!("M{x} {}c48 -16 48 22 {ARROW} 12", y + 6.0);
        Self { path, arrow: arrow((x, y + 18.0), -1.0), label: (x + 74.0, y + 6.0) }
    }
}

fn on_curve((x0, y0): Point, (x1, y1): Point, t: f64) -> Point {
    let across = 1.5 * t * (1.0 - t) + t.powi(3);
    let down = t * t * (3.0 - 2.0 * t);
    (x0 + (x1 - x0) * across, y0 + (y1 - y0) * down)
}

fn arrow((x, y): Point, heading: f64) -> String {
    format!("M{x} {y}l{} -5.5v11z", -heading * (ARROW + 1.0))
}
