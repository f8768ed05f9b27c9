//! What `members` prints.

use borough_api::v1::{Member, MembersResponse, member::State};
use borough_config::PlaneRef;
use serde_json::{Value, json};

use super::cells::unless_empty;

pub fn table(listed: &MembersResponse) -> String {
    let has_details = listed.members.iter().any(|member| !member.detail.is_empty());
    let columns = if has_details { 3 } else { 2 };
    let rows = listed.members.iter().map(|it| {
        [it.namespace.clone(), state(it).to_owned(), it.detail.clone()].into_iter().take(columns)
    });
    super::table(&["NAMESPACE", "STATE", "DETAIL"][..columns], columns, rows)
}

pub fn json(plane: &PlaneRef, listed: &MembersResponse) -> Value {
    let rows = listed.members.iter().map(|it| json!({"namespace": it.namespace, "state": state(it), "detail": unless_empty(&it.detail)}));
    json!({"plane": plane.to_string(), "members": rows.collect::<Value>()})
}

fn state(member: &Member) -> &'static str {
    match member.state() {
        State::Member => "member",
        State::Offered => "offered",
        State::Replaced => "replaced",
        State::Unspecified => "unknown",
    }
}
