//! Reads JSON from a stream, and keeps only the fields that are asked for.
//!
//! A page of a list can be hundreds of megabytes, and serde_json cannot wait for more input in the
//! middle of a value. So this module only finds where values begin and end, and serde_json parses
//! what was kept.

use std::{io, time::Duration};

use futures::{AsyncBufRead, AsyncBufReadExt, FutureExt, future::BoxFuture};
use tokio::time::Instant;

/// Longer than any key that Kubernetes allows in labels, annotations or a ConfigMap.
const MAX_KEY_BYTES: usize = 512;
/// How long the reader and its caller work before other tasks get a turn.
const TIME_SLICE: Duration = Duration::from_millis(4);

/// The parts of a value that are kept. The shape of an array is that of its items.
#[derive(Clone, Copy)]
pub(crate) enum Shape {
    Whole,
    Fields(&'static [(&'static str, Shape)]),
    /// The entries of a map whose keys start with this.
    Prefixed(&'static str),
}

pub(crate) struct JsonFilter<R> {
    source: R,
    slice_began: Instant,
}

/// What was kept of one value.
#[derive(Default)]
pub(crate) struct Kept {
    pub(crate) json: Vec<u8>,
    /// A field was too large, and is `null` in `json`.
    pub(crate) is_cut: bool,
    /// While a field is read, the length that `json` must not pass.
    ceiling: Option<usize>,
    is_full: bool,
}

/// Finds the end of one value, over any number of chunks.
#[derive(Default)]
struct Scanner {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

impl<R: AsyncBufRead + Unpin + Send> JsonFilter<R> {
    pub(crate) fn new(source: R) -> Self {
        Self { source, slice_began: Instant::now() }
    }

    /// Reads the next value. No array, map or string in it keeps more than `max_field_bytes`.
    pub(crate) async fn read(&mut self, shape: Shape, max_field_bytes: usize) -> io::Result<Kept> {
        let mut kept = Kept::default();
        self.field(shape, max_field_bytes, &mut kept).await?;
        Ok(kept)
    }

    pub(crate) async fn skip(&mut self) -> io::Result<()> {
        self.copy(&mut Kept::with_ceiling(0)).await
    }

    /// Steps into an object or an array. Returns false, having skipped it, for any other value.
    pub(crate) async fn enter(&mut self, bracket: u8) -> io::Result<bool> {
        if self.take(bracket).await? {
            return Ok(true);
        }
        self.skip().await.map(|()| false)
    }

    /// The next key of an object that was entered, or `None` at its end. Escapes stay as they are.
    pub(crate) async fn next_key(&mut self) -> io::Result<Option<String>> {
        if self.take(b'}').await? {
            return Ok(None);
        }
        self.take(b',').await?;
        let mut quoted = Kept::with_ceiling(MAX_KEY_BYTES);
        self.copy(&mut quoted).await?;
        if !self.take(b':').await? {
            return Err(malformed());
        }
        let key = quoted.json.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\""));
        let key = key.filter(|_| !quoted.is_full).unwrap_or_default();
        Ok(Some(String::from_utf8_lossy(key).into_owned()))
    }

    /// Whether an array that was entered has another item.
    pub(crate) async fn has_item(&mut self) -> io::Result<bool> {
        if self.take(b']').await? {
            return Ok(false);
        }
        self.take(b',').await.map(|_| true)
    }

    pub(crate) async fn yield_if_due(&mut self) {
        if self.slice_began.elapsed() >= TIME_SLICE {
            tokio::task::yield_now().await;
            self.slice_began = Instant::now();
        }
    }

    /// The limit is for each outermost value whose size the shape does not bound. A large field
    /// therefore never takes the room of a small one.
    async fn field(&mut self, shape: Shape, max_bytes: usize, kept: &mut Kept) -> io::Result<()> {
        let is_record = matches!(shape, Shape::Fields(_)) && self.peek().await? == b'{';
        if is_record || kept.ceiling.is_some() {
            return self.filter(shape, max_bytes, kept).await;
        }
        let start = kept.json.len();
        kept.ceiling = Some(start + max_bytes);
        self.filter(shape, max_bytes, kept).await?;
        kept.ceiling = None;
        if std::mem::take(&mut kept.is_full) {
            kept.is_cut = true;
            kept.json.truncate(start);
            kept.push(b"null");
        }
        Ok(())
    }

    fn filter<'a>(
        &'a mut self,
        shape: Shape,
        max_bytes: usize,
        kept: &'a mut Kept,
    ) -> BoxFuture<'a, io::Result<()>> {
        async move {
            if matches!(shape, Shape::Whole) {
                self.copy(kept).await
            } else if self.take(b'{').await? {
                self.filter_object(shape, max_bytes, kept).await
            } else if self.take(b'[').await? {
                self.filter_array(shape, max_bytes, kept).await
            } else {
                self.copy(kept).await
            }
        }
        .boxed()
    }

    async fn filter_object(
        &mut self,
        shape: Shape,
        max_bytes: usize,
        kept: &mut Kept,
    ) -> io::Result<()> {
        kept.push(b"{");
        let mut separator = "";
        while let Some(key) = self.next_key().await? {
            let Some(inner) = shape.of_key(&key) else {
                self.skip().await?;
                continue;
            };
            for part in [separator, "\"", &key, "\":"] {
                kept.push(part.as_bytes());
            }
            separator = ",";
            self.field(inner, max_bytes, kept).await?;
        }
        kept.push(b"}");
        Ok(())
    }

    async fn filter_array(
        &mut self,
        shape: Shape,
        max_bytes: usize,
        kept: &mut Kept,
    ) -> io::Result<()> {
        kept.push(b"[");
        let mut separator = "";
        while self.has_item().await? {
            kept.push(separator.as_bytes());
            separator = ",";
            // An array within an array is copied, so only the shape decides how deep calls nest.
            let inner = if self.peek().await? == b'{' { shape } else { Shape::Whole };
            self.filter(inner, max_bytes, kept).await?;
        }
        kept.push(b"]");
        Ok(())
    }

    async fn copy(&mut self, kept: &mut Kept) -> io::Result<()> {
        if b",:]}".contains(&self.peek().await?) {
            return Err(malformed());
        }
        let mut scanner = Scanner::default();
        loop {
            let chunk = self.chunk().await?;
            let end = scanner.end_in(chunk);
            let length = end.unwrap_or(chunk.len());
            kept.push(&chunk[..length]);
            self.source.consume_unpin(length);
            if end.is_some() {
                return Ok(());
            }
            self.yield_if_due().await;
        }
    }

    async fn take(&mut self, byte: u8) -> io::Result<bool> {
        let is_next = self.peek().await? == byte;
        if is_next {
            self.source.consume_unpin(1);
        }
        Ok(is_next)
    }

    /// The next byte that is not white space.
    async fn peek(&mut self) -> io::Result<u8> {
        loop {
            let byte = self.chunk().await?[0];
            if !byte.is_ascii_whitespace() {
                return Ok(byte);
            }
            self.source.consume_unpin(1);
        }
    }

    /// Never empty: the end of the input is the error `UnexpectedEof`.
    async fn chunk(&mut self) -> io::Result<&[u8]> {
        let chunk = self.source.fill_buf().await?;
        if chunk.is_empty() { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(chunk) }
    }
}

impl Shape {
    fn of_key(self, key: &str) -> Option<Self> {
        match self {
            Self::Whole => Some(Self::Whole),
            Self::Fields(fields) => {
                fields.iter().find(|(name, _)| *name == key).map(|(_, shape)| *shape)
            }
            Self::Prefixed(prefix) => key.starts_with(prefix).then_some(Self::Whole),
        }
    }
}

impl Kept {
    fn with_ceiling(ceiling: usize) -> Self {
        Self { ceiling: Some(ceiling), ..Self::default() }
    }

    fn push(&mut self, bytes: &[u8]) {
        self.is_full |= self.ceiling.is_some_and(|ceiling| self.json.len() + bytes.len() > ceiling);
        if !self.is_full {
            self.json.extend_from_slice(bytes);
        }
    }
}

impl Scanner {
    /// How many bytes of `chunk` the value takes, if it ends there.
    fn end_in(&mut self, chunk: &[u8]) -> Option<usize> {
        // Most of a large object is within long strings, and these two searches are far quicker.
        if self.in_string && !self.is_escaped && !chunk.contains(&b'"') && !chunk.contains(&b'\\') {
            return None;
        }
        for (index, byte) in chunk.iter().enumerate() {
            if self.in_string {
                self.in_string = self.is_escaped || *byte != b'"';
                self.is_escaped = !self.is_escaped && *byte == b'\\';
                if !self.in_string && self.depth == 0 {
                    return Some(index + 1);
                }
                continue;
            }
            match (byte, self.depth) {
                (b'"', _) => self.in_string = true,
                (b'{' | b'[', _) => self.depth += 1,
                // A number, `true`, `false` or `null` ends where something else begins.
                (b',' | b'}' | b']', 0) => return Some(index),
                (b'}' | b']', 1) => return Some(index + 1),
                (b'}' | b']', _) => self.depth -= 1,
                _ => {}
            }
        }
        None
    }
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the API server's answer could not be read")
}

#[cfg(test)]
mod tests {
    use futures::io::BufReader;
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::{Shape::*, *};

    const SHAPE: Shape = Fields(&[
        ("name", Whole),
        ("notes", Prefixed("ours/")),
        ("spec", Fields(&[("items", Fields(&[("port", Whole)])), ("address", Whole)])),
    ]);

    async fn read(text: &str, chunk_bytes: usize, max_field_bytes: usize) -> io::Result<Kept> {
        let source = BufReader::with_capacity(chunk_bytes, text.as_bytes());
        JsonFilter::new(source).read(SHAPE, max_field_bytes).await
    }

    fn parsed(kept: &Kept) -> Value {
        serde_json::from_slice(&kept.json).unwrap()
    }

    /// What the filter should keep, worked out on the whole value.
    fn filtered(value: &Value, shape: Shape) -> Value {
        match value {
            Value::Array(items) => items
                .iter()
                .map(|item| filtered(item, if item.is_array() { Whole } else { shape }))
                .collect(),
            Value::Object(fields) if !matches!(shape, Whole) => fields
                .iter()
                .filter_map(|(key, field)| Some((key.clone(), filtered(field, shape.of_key(key)?))))
                .collect(),
            other => other.clone(),
        }
    }

    fn any_object() -> impl Strategy<Value = Value> {
        let key = || "name|notes|spec|items|port|address|ours/[a-z]|[a-z]{0,2}";
        let object_of = move |values| {
            prop::collection::btree_map(key(), values, 0..6).prop_map(Value::from_iter)
        };
        let scalar = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            r#"[\\"{}\[\],:é\n a]{0,8}"#.prop_map(Value::from),
        ];
        let value = scalar.prop_recursive(4, 60, 6, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                object_of(inner),
            ]
        });
        object_of(value.boxed())
    }

    proptest! {
        #[test]
        fn it_keeps_what_a_parser_of_the_whole_value_would(
            object in any_object(),
            chunk_bytes in 1..50usize,
            is_indented: bool,
        ) {
            let text = if is_indented { format!("{object:#}") } else { object.to_string() };
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            let kept = runtime.block_on(read(&text, chunk_bytes, 1 << 20)).unwrap();
            prop_assert_eq!(parsed(&kept), filtered(&object, SHAPE));
        }
    }

    #[tokio::test]
    async fn only_the_named_fields_are_kept_wherever_the_chunks_end() {
        let tricky = "a\\\"},\"name\":[\\é\n\\";
        let object = json!({
            "other": {"name": tricky, "deep": [[{}], [], 1.5e3]},
            "name": tricky,
            "notes": {"theirs": tricky, "ours/a": "1", tricky: null},
            "spec": {"items": [{"port": 80, "env": [tricky]}, {}, null], "address": true},
            "last": -1,
        });
        let wanted = json!({
            "name": tricky,
            "notes": {"ours/a": "1"},
            "spec": {"items": [{"port": 80}, {}, null], "address": true},
        });
        for text in [format!("{object}"), format!("{object:#}")] {
            for chunk_bytes in 1..40 {
                assert_eq!(parsed(&read(&text, chunk_bytes, 1000).await.unwrap()), wanted);
            }
        }
    }

    #[tokio::test]
    async fn a_large_field_that_is_not_kept_takes_no_memory() {
        let item = json!({"env": "x".repeat(1 << 20), "port": 1});
        let text = json!({"spec": {"items": [item]}}).to_string();
        let kept = read(&text, 16_384, 100).await.unwrap();
        assert!(!kept.is_cut && kept.json.capacity() < 200);
    }

    #[tokio::test]
    async fn a_field_that_is_too_large_is_cut_and_those_after_it_are_kept() {
        let object = json!({"spec": {"items": vec![json!({"port": 1}); 1000], "address": "a"}});
        let kept = read(&object.to_string(), 64, 100).await.unwrap();
        assert!(kept.is_cut && kept.json.capacity() < 400);
        assert_eq!(parsed(&kept), json!({"spec": {"items": null, "address": "a"}}));
    }

    #[tokio::test]
    async fn input_that_is_cut_short_garbled_or_endlessly_nested_is_an_error() {
        let nested = format!(r#"{{"spec":{}"#, "[".repeat(100_000));
        for text in ["", r#"{"name":"a"#, r#"{"name" 1}"#, r#"{"spec":[}"#, r#"{"a":}"#, &nested] {
            assert!(read(text, 4096, 100).await.is_err(), "{text}");
        }
    }
}
