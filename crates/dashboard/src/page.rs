//! The pages that there are, with their addresses and titles.

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Page {
    Overview,
    Graph,
    Workload,
    Tap,
    Trust,
    Fleet,
}

impl Page {
    pub fn named(name: &str) -> Option<Self> {
        let all =
            [Self::Overview, Self::Graph, Self::Workload, Self::Tap, Self::Trust, Self::Fleet];
        all.into_iter().find(|page| page.name() == name)
    }

    /// The last part of the page's address.
    pub fn name(self) -> &'static str {
        match self {
            Self::Overview => "",
            Self::Graph => "graph",
            Self::Workload => "workload",
            Self::Tap => "tap",
            Self::Trust => "trust",
            Self::Fleet => "fleet",
        }
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Overview => "Overview",
            Self::Graph => "Call graph",
            Self::Workload => "Workload",
            Self::Tap => "Tap",
            Self::Trust => "Trust",
            Self::Fleet => "Fleet",
        }
    }

    pub fn has_window(self) -> bool {
        matches!(self, Self::Overview | Self::Graph | Self::Workload | Self::Fleet)
    }
}
