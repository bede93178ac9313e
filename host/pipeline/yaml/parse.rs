//! From text to a tree, with aliases and merge keys expanded, within limits.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use saphyr_parser::{Event, Marker, Parser, ScalarStyle, Span, StrInput};

use super::node::{MAX_DEPTH, Node, Value};
use crate::pipeline::problem::{Origin, Place, Problem, Text};

/// Bytes that anchors and aliases may copy in all.
const MAX_COPIED: usize = 64 << 20;

impl Node {
    /// `name` stands for the text in messages.
    pub fn parse(name: String, content: &str) -> Result<Self, Problem> {
        document(&Arc::new(Text { origin: Origin::Yaml, name, content: content.to_owned() }), 0)
    }
}

/// Parses the one document in `text`, from byte `start`.
pub(super) fn document(text: &Arc<Text>, start: usize) -> Result<Node, Problem> {
    let content = &text.content[start..];
    let offsets = content.char_indices().map(|(offset, _)| start + offset).chain([text.content.len()]).collect();
    let mut builder =
        Builder { events: Parser::new_from_str(content), text, offsets, anchors: HashMap::new(), copied: 0 };
    let mut root = None;
    loop {
        match builder.next()? {
            (Event::StreamEnd, place) => return root.ok_or_else(|| Problem::new("the pipeline is empty").at(&place)),
            (Event::DocumentStart(_), place) if root.is_some() => {
                return Err(Problem::new("a pipeline is one YAML document, and a second starts here").at(&place));
            }
            (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
            (event, place) => root = Some(builder.node(event, place, 0)?),
        }
    }
}

struct Builder<'a> {
    events: Parser<'a, StrInput<'a>>,
    text: &'a Arc<Text>,
    /// The parser counts characters. This is each one's byte offset.
    offsets: Vec<usize>,
    anchors: HashMap<usize, Node>,
    copied: usize,
}

impl<'a> Builder<'a> {
    fn place(&self, Span { start, end }: Span) -> Place {
        let offset = |marker: Marker| self.offsets[marker.index().min(self.offsets.len() - 1)];
        Place { text: self.text.clone(), bytes: offset(start)..offset(end).max(offset(start)) }
    }

    fn next(&mut self) -> Result<(Event<'a>, Place), Problem> {
        match self.events.next() {
            Some(Ok((event, span))) => Ok((event, self.place(span))),
            Some(Err(error)) => Err(Problem::new(format!("this is not valid YAML: {}", error.info()))
                .at(&self.place(Span::empty(*error.marker())))),
            None => Err(Problem::new("the YAML ends too early")),
        }
    }

    fn node(&mut self, event: Event<'a>, place: Place, depth: usize) -> Result<Node, Problem> {
        let problem = |message: String| Problem::new(message).at(&place);
        if depth > MAX_DEPTH {
            return Err(problem(format!("the YAML is nested more than {MAX_DEPTH} levels deep")));
        }
        let (value, anchor, tag) = match event {
            Event::Alias(anchor) => {
                let node = self
                    .anchors
                    .get(&anchor)
                    .cloned()
                    .ok_or_else(|| problem("an alias cannot be inside its own anchor".into()))?;
                return self.charge(&node, depth, &place).map(|()| node);
            }
            Event::Scalar(text, style, anchor, tag) => {
                let plain = style == ScalarStyle::Plain && tag.is_none();
                (Value::Scalar { text: text.into_owned(), plain }, anchor, tag.filter(|tag| tag.suffix != "str"))
            }
            Event::SequenceStart(anchor, tag) => (Value::List(self.children(depth)?), anchor, tag),
            Event::MappingStart(anchor, tag) => (Value::Map(entries(self.children(depth)?)?), anchor, tag),
            _ => return Err(problem("expected a value".into())),
        };
        if let Some(tag) = tag {
            return Err(problem(format!("the YAML tag `{}` is not supported", tag.suffix))
                .help("quote text that starts with `!`"));
        }
        let node = Node::new(value, place);
        if anchor != 0 {
            self.charge(&node, depth, &node.place)?;
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    fn children(&mut self, depth: usize) -> Result<Vec<Node>, Problem> {
        let mut children = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd | Event::MappingEnd, _) => return Ok(children),
                (event, place) => children.push(self.node(event, place, depth + 1)?),
            }
        }
    }

    /// Counts a copy of `node` against the limits.
    fn charge(&mut self, node: &Node, depth: usize, place: &Place) -> Result<(), Problem> {
        self.copied += size_of::<Node>() + node.text().map_or(0, str::len);
        if self.copied > MAX_COPIED || depth > MAX_DEPTH {
            let limits = format!("{} MiB or {MAX_DEPTH} levels", MAX_COPIED >> 20);
            return Err(Problem::new(format!("the YAML's aliases expand to more than {limits}")).at(place));
        }
        match &node.value {
            Value::Scalar { .. } => Ok(()),
            Value::List(items) => items.iter().try_for_each(|item| self.charge(item, depth + 1, place)),
            Value::Map(entries) => entries
                .iter()
                .flat_map(|(key, value)| [key, value])
                .try_for_each(|it| self.charge(it, depth + 1, place)),
        }
    }
}

/// Pairs up keys and values. Written keys win over merged ones, and earlier merges over later.
fn entries(children: Vec<Node>) -> Result<Vec<(Node, Node)>, Problem> {
    let (mut entries, mut merged, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    let mut children = children.into_iter();
    while let (Some(key), Some(value)) = (children.next(), children.next()) {
        let Some(name) = key.text() else {
            let help = "a template that starts with `{{` needs quotes around it";
            return Err(Problem::new("a key must be plain text").help(help).at(&key.place));
        };
        if !seen.insert(name.to_owned()) {
            return Err(Problem::new(format!("the key `{name}` is written twice")).at(&key.place));
        }
        match (key.plain(), value.value) {
            (Some("<<"), Value::List(maps)) => merged = maps,
            (Some("<<"), map) => merged = vec![Node::new(map, value.place)],
            (_, other) => entries.push((key, Node::new(other, value.place))),
        }
    }
    for map in merged {
        let Value::Map(more) = map.value else { return Err(Problem::new("`<<` merges mappings only").at(&map.place)) };
        entries.extend(more.into_iter().filter(|(key, _)| seen.insert(key.text().unwrap_or_default().to_owned())));
    }
    Ok(entries)
}
