//! Random workloads in random layouts, written by other code than the crate's own.

use proptest::{prelude::Rng, test_runner::TestRng};
use serde_json::{Value, json};

pub struct Writer(pub TestRng);

impl Writer {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0.next_u32() as usize % bound
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn deployment(&mut self) -> Value {
        let labels = self.object(json!({}), json!({"app": "web"}));
        let annotations = self.object(json!({}), json!({"note": "é # no\n\n", "b": "c\nd\n"}));
        let sysctls = json!({"sysctls": [{"name": "kernel.shm_rmid_forced", "value": "1"}]});
        let optional = json!({
            "initContainers": self.containers("init", 0),
            "volumes": [{"name": "data", "emptyDir": {}}],
            "imagePullSecrets": [{"name": "registry"}],
            "securityContext": self.object(json!({}), sysctls),
        });
        let containers = json!({"containers": self.containers("app", 1)});
        let spec = json!({"spec": self.object(containers, optional)});
        let metadata =
            self.object(json!({}), json!({"labels": labels, "annotations": annotations}));
        let template = self.object(spec, json!({"metadata": metadata}));
        let spec = self.object(json!({"template": template}), json!({"replicas": 2}));
        self.object(json!({"apiVersion": "apps/v1", "kind": "Deployment", "spec": spec}), json!({}))
    }

    fn containers(&mut self, prefix: &str, least: usize) -> Value {
        let optional = json!({
            "args": ["-c", "run\n"],
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        });
        let indices = 0..least + self.below(3);
        let name = |index| json!({"name": format!("{prefix}{index}")});
        indices.map(|index| self.object(name(index), optional.clone())).collect()
    }

    /// The fields in a random order, each optional one present, missing, null or empty.
    fn object(&mut self, required: Value, optional: Value) -> Value {
        let mut fields: Vec<_> = required.as_object().unwrap().clone().into_iter().collect();
        for (key, value) in optional.as_object().unwrap().clone() {
            match (self.below(6), value) {
                (0 | 1, _) => {}
                (2, Value::Array(_) | Value::Object(_)) => fields.push((key, Value::Null)),
                (3, Value::Array(_)) => fields.push((key, json!([]))),
                (_, value) => fields.push((key, value)),
            }
        }
        fields.sort_by_cached_key(|_| self.0.next_u32());
        fields.into_iter().collect()
    }

    pub fn document(&mut self, value: &Value) -> String {
        match self.below(10) {
            0 => value.to_string(),
            1 => format!("{value:#}"),
            2 => self.flow(value, 0),
            _ => self.block(value, 0),
        }
    }

    /// A collection whose first entry starts where the text so far ends, at `column`.
    fn block(&mut self, value: &Value, column: usize) -> String {
        let mut text = String::new();
        for (key, value) in entries(value) {
            if !text.is_empty() {
                text += &format!("\n{}", " ".repeat(column));
            }
            text += &key.map_or("-".to_owned(), |key| format!("{}:", self.string(key)));
            text += &self.block_value(value, column, key.is_some());
        }
        text
    }

    fn block_value(&mut self, value: &Value, column: usize, keyed: bool) -> String {
        let anchor = self.pick(&["", "", "", "", " &unused"]);
        let comment = self.pick(&["", "", "", "  ", " # [a: b", "\n# c", "\n\n", " # d\n   # e"]);
        match value {
            Value::String(text) if text.ends_with('\n') && self.below(4) > 0 => {
                let lines = text.lines().map(|line| format!("\n{}  {line}", " ".repeat(column)));
                let header = if text.ends_with("\n\n") { "|+" } else { "|" };
                format!("{anchor} {header}{}", lines.collect::<String>())
            }
            Value::Null if self.below(2) == 0 => format!("{anchor}{comment}"),
            _ if entries(value).is_empty() || self.below(6) == 0 => {
                format!("{anchor} {}{comment}", self.flow(value, column))
            }
            _ if !keyed && self.below(4) > 0 => format!(" {}", self.block(value, column + 2)),
            _ => {
                let column = column + self.below(4) + usize::from(!keyed || value.is_object());
                format!("{anchor}{comment}\n{}{}", " ".repeat(column), self.block(value, column))
            }
        }
    }

    fn flow(&mut self, value: &Value, column: usize) -> String {
        let (open, close) = match value {
            Value::Null => return self.pick(&["null", "~", "Null"]).to_owned(),
            Value::String(text) => return self.string(text),
            Value::Array(_) => ('[', ']'),
            Value::Object(_) => ('{', '}'),
            other => return other.to_string(),
        };
        let margin = " ".repeat(column + 2);
        let gap =
            self.pick(&["", " ", &format!("\n{margin}"), &format!(" # ]\n{margin}")]).to_owned();
        let mut items = Vec::new();
        for (key, value) in entries(value) {
            let key = key.map_or(String::new(), |key| format!("{}: ", self.string(key)));
            items.push(format!("{gap}{key}{}", self.flow(value, column + 2)));
        }
        let last_comma = if items.is_empty() { "" } else { self.pick(&["", ","]) };
        format!("{open}{}{last_comma}{gap}{close}", items.join(","))
    }

    fn string(&mut self, text: &str) -> String {
        let word = text.chars().all(|c| c.is_ascii_alphabetic());
        match self.below(6) {
            0 if word => format!("'{text}'"),
            2.. if word => text.to_owned(),
            _ => json!(text).to_string(),
        }
    }
}

fn entries(value: &Value) -> Vec<(Option<&str>, &Value)> {
    let fields = value.as_object().into_iter().flatten().map(|(k, v)| (Some(k.as_str()), v));
    fields.chain(value.as_array().into_iter().flatten().map(|item| (None, item))).collect()
}
