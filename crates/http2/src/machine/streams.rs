//! The streams of a connection, and the queues in which they wait to send.

use std::{
    collections::VecDeque,
    ops::{Index, IndexMut},
    task::{Context, Waker},
    time::Instant,
};

use slab::Slab;

use super::{inbox::Inbox, outbox::Outbox};
use crate::{error::StreamError, frame::StreamId};

/// A connection with no stream keeps room for no more than this many.
const KEPT_CAPACITY: usize = 16;

/// Names a stream for as long as it is kept. A client's stream has one before it has an identifier.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Key(usize);

pub(super) struct Stream {
    /// 0 while a client's stream waits to be opened.
    pub(super) id: StreamId,
    pub(super) inbox: Inbox,
    pub(super) outbox: Outbox,
    pub(super) error: Option<StreamError>,
    /// Whether the caller has a handle to it, or is about to get one.
    pub(super) is_held: bool,
    /// When a server's stream began.
    pub(super) accepted_at: Option<Instant>,
    queue: Option<Queue>,
    waker: Option<Waker>,
}

/// What a stream that has something to send waits for. One that waits for its own window is in no queue.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Queue {
    /// A place among the streams that the server takes at once.
    Opening,
    ConnectionWindow,
    /// Room in the output.
    Room,
}

#[derive(Default)]
pub(super) struct Streams {
    kept: Slab<Stream>,
    /// The streams that are open or half closed, in the order of their identifiers. The peer may choose
    /// those, so they are searched and not hashed.
    open: VecDeque<(StreamId, Key)>,
    queues: [VecDeque<Key>; 3],
}

impl Stream {
    pub(super) fn new(inbox: Inbox, outbox: Outbox) -> Self {
        Self {
            id: 0,
            inbox,
            outbox,
            error: None,
            is_held: true,
            accepted_at: None,
            queue: None,
            waker: None,
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.error.is_some() || (self.inbox.has_ended() && self.outbox.has_ended())
    }

    /// Has the task woken when anything about the stream changes.
    pub(super) fn watch(&mut self, cx: &Context<'_>) {
        match &mut self.waker {
            Some(waker) => waker.clone_from(cx.waker()),
            None => self.waker = Some(cx.waker().clone()),
        }
    }

    pub(super) fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    pub(super) fn let_go(&mut self) {
        self.is_held = false;
        self.waker = None;
    }
}

impl Streams {
    pub(super) fn insert(&mut self, stream: Stream) -> Key {
        Key(self.kept.insert(stream))
    }

    /// `id` is higher than any before it.
    pub(super) fn open(&mut self, key: Key, id: StreamId) {
        self[key].id = id;
        self.open.push_back((id, key));
    }

    /// Takes a stream that has closed out of the open ones and out of its queue. It is forgotten unless
    /// the caller still holds it.
    pub(super) fn close(&mut self, key: Key) {
        if let Some(place) = self.place_of(self[key].id) {
            self.open.remove(place);
        }
        if let Some(queue) = self[key].queue.take() {
            self.queues[queue as usize].retain(|queued| *queued != key);
        }
        if !self[key].is_held {
            self.kept.remove(key.0);
        }
        if self.kept.is_empty() && self.kept.capacity() > KEPT_CAPACITY {
            *self = Self::default();
        }
    }

    pub(super) fn find_open(&self, id: StreamId) -> Option<Key> {
        self.place_of(id).map(|place| self.open[place].1)
    }

    pub(super) fn open_keys(&self) -> Vec<Key> {
        self.open.iter().map(|(_, key)| *key).collect()
    }

    pub(super) fn last_open(&self) -> Option<(StreamId, Key)> {
        self.open.back().copied()
    }

    pub(super) fn open_count(&self) -> usize {
        self.open.len()
    }

    /// It counts the closed streams that the caller still holds too.
    pub(super) fn kept_count(&self) -> usize {
        self.kept.len()
    }

    pub(super) fn footprint(&self) -> usize {
        self.kept.capacity() * size_of::<Stream>()
    }

    pub(super) fn have_all_closed(&self) -> bool {
        self.open.is_empty() && !self.any_waits_for(Queue::Opening)
    }

    pub(super) fn any_waits_for(&self, queue: Queue) -> bool {
        !self.queues[queue as usize].is_empty()
    }

    /// A stream that is in a queue already keeps its place.
    pub(super) fn enqueue(&mut self, key: Key, queue: Queue) {
        if self[key].queue.is_none() {
            self[key].queue = Some(queue);
            self.queues[queue as usize].push_back(key);
        }
    }

    pub(super) fn dequeue(&mut self, queue: Queue) -> Option<Key> {
        let key = self.queues[queue as usize].pop_front()?;
        self[key].queue = None;
        Some(key)
    }

    fn place_of(&self, id: StreamId) -> Option<usize> {
        self.open.binary_search_by_key(&id, |(id, _)| *id).ok()
    }
}

impl Index<Key> for Streams {
    type Output = Stream;

    fn index(&self, key: Key) -> &Stream {
        &self.kept[key.0]
    }
}

impl IndexMut<Key> for Streams {
    fn index_mut(&mut self, key: Key) -> &mut Stream {
        &mut self.kept[key.0]
    }
}
