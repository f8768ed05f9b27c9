//! Keeps messages small. Decoded, one can take a hundred times its size, so a plane takes no large
//! one from a proxy or a peer.

use prost::Message;

pub const MAX_MESSAGE_BYTES: usize = 256 << 10;
/// Leaves room for the item that crosses it, and for the message's other fields.
const BATCH_BYTES: usize = 64 << 10;

/// The items in order, in groups that each fit a message.
pub fn by_size<T: Message>(items: impl IntoIterator<Item = T>) -> Vec<Vec<T>> {
    in_groups_of(BATCH_BYTES, items)
}

/// The items in order. A group ends with the item that takes it to `group_bytes`.
pub fn in_groups_of<T: Message>(
    group_bytes: usize,
    items: impl IntoIterator<Item = T>,
) -> Vec<Vec<T>> {
    let mut groups = Vec::<Vec<T>>::new();
    let mut bytes = 0;
    for item in items {
        if groups.is_empty() || bytes >= group_bytes {
            groups.push(Vec::new());
            bytes = 0;
        }
        bytes += item.encoded_len() + 2;
        groups.last_mut().expect("one was just added").push(item);
    }
    groups
}

/// A busy proxy asks for the acknowledgement of only one report in so many, which spares the plane a write
/// for each of the others.
pub const REPORTS_PER_ANSWER: u64 = 5;
