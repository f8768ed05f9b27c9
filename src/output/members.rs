//! What `members` prints.

use borough_api::v1::{Member, MembersResponse, member::State};
use borough_config::PlaneRef;
use serde_json::{Value, json};

use super::cells::unless_empty;

pub fn table(listed: &MembersResponse) -> String {
    let has_details = listed.members.iter().any(|member| !member.detail.is_empty());
    let columns = if has_details { 3 } else { 2 };
    let rows = listed.members.iter().map(|member| {
        [member.namespace.clone(), state(member).to_owned(), member.detail.clone()]
            .into_iter()
            .take(columns)
    });
    super::table(&["NAMESPACE", "STATE", "DETAIL"][..columns], columns, rows)
}

pub fn json(plane: &PlaneRef, listed: &MembersResponse) -> Value {
    let rows = listed.members.iter().map(|member| json!({"namespace": member.namespace, "state": state(member), "detail": unless_empty(&member.detail)}));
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
