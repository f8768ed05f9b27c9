//! The addresses that the pod's lookups have returned, and for which names. The proxy keeps them in a
//! file, for the launcher and for its own restart.

use std::{fs, net::IpAddr, path::Path};

use borough_config::HostName;
use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{DNSClass, Name, RData},
};

/// Each line is an address, a space and a name. The latest lookup comes last.
pub const FILE: &str = "lookups";
/// The name that was asked, and the aliases that it leads through.
const MAX_CHAIN: usize = 8;
const MAX_ADDRESSES: usize = 128;

/// What one answer says: each of the names stands for each of the addresses.
#[derive(Debug, Default, PartialEq)]
pub struct Resolved {
    /// The name that was asked comes first.
    pub names: Vec<HostName>,
    pub addresses: Vec<IpAddr>,
}

impl Resolved {
    /// Only records that the question leads to count. A name keeps the suffix that the resolver's search
    /// path gave it, as whoever owns that suffix has chosen the addresses.
    pub fn of(answer: &Message) -> Option<Self> {
        let [question] = &answer.queries[..] else { return None };
        let is_of_addresses =
            question.query_class == DNSClass::IN && question.query_type.is_ip_addr();
        if !is_of_addresses || answer.metadata.response_code != ResponseCode::NoError {
            return None;
        }
        let chain = std::iter::successors(Some(&question.name), |name| alias_of(name, answer));
        let chain = Vec::from_iter(chain.take(MAX_CHAIN));
        let last = *chain.last()?;
        let records = answer.answers.iter().filter(|record| record.name == *last);
        let addresses = records.filter_map(|record| record.data.ip_addr());
        Some(Self {
            names: chain.iter().filter_map(|name| name.to_ascii().parse().ok()).collect(),
            addresses: addresses.map(|ip| ip.to_canonical()).take(MAX_ADDRESSES).collect(),
        })
    }
}

fn alias_of<'a>(name: &Name, answer: &'a Message) -> Option<&'a Name> {
    answer.answers.iter().find_map(|record| match &record.data {
        RData::CNAME(target) if record.name == *name => Some(&target.0),
        _ => None,
    })
}

pub fn line(address: IpAddr, name: &HostName) -> String {
    format!("{address} {name}\n")
}

/// A line that a crash cut short is left out, since the start of a name can be another name.
pub fn parse(text: &str) -> impl Iterator<Item = (IpAddr, HostName)> {
    text.split_inclusive('\n').filter_map(|line| {
        let (address, name) = line.strip_suffix('\n')?.split_once(' ')?;
        Some((address.parse().ok()?, name.parse().ok()?))
    })
}

/// Empty if there is no file.
pub fn read(folder: &Path) -> Vec<(IpAddr, HostName)> {
    parse(&fs::read_to_string(folder.join(FILE)).unwrap_or_default()).collect()
}

/// Parses only the lines of this address, as it is asked at every dial while the plane is away.
pub fn names_of(address: IpAddr, folder: &Path) -> Vec<HostName> {
    let start = format!("{address} ");
    let text = fs::read_to_string(folder.join(FILE)).unwrap_or_default();
    let lines = text.split_inclusive('\n').filter(|line| line.starts_with(&start));
    lines.flat_map(parse).map(|(_, name)| name).collect()
}

#[cfg(test)]
pub(crate) mod tests {
    use hickory_proto::{
        op::Query,
        rr::{Record, RecordType, rdata::CNAME},
    };

    use super::*;

    /// Each record is an owner, and an address or an alias.
    pub(crate) fn answer(asked: &str, records: &[(&str, &str)]) -> Message {
        let name = |text: &str| Name::from_ascii(text).unwrap();
        let mut answer = Message::query().into_response();
        answer.add_query(Query::query(name(asked), RecordType::A));
        for (owner, value) in records {
            let data = match value.parse::<IpAddr>() {
                Ok(IpAddr::V4(ip)) => RData::A(ip.into()),
                Ok(IpAddr::V6(ip)) => RData::AAAA(ip.into()),
                Err(_) => RData::CNAME(CNAME(name(value))),
            };
            answer.add_answer(Record::from_rdata(name(owner), 5, data));
        }
        answer
    }

    fn in_words(answer: &Message) -> String {
        let Resolved { names, addresses } = Resolved::of(answer).unwrap();
        format!("{:?} {addresses:?}", Vec::from_iter(names.iter().map(HostName::as_str)))
    }

    #[test]
    fn the_name_that_was_asked_and_its_aliases_stand_for_the_addresses_at_the_end() {
        let records = [
            ("edge.cdn.test.", "2001:db8::1"),
            ("edge.cdn.test.", "::ffff:192.0.2.1"),
            ("api.example.test.", "Edge.cdn.test."),
        ];
        assert_eq!(
            in_words(&answer("API.example.test.", &records)),
            r#"["api.example.test", "edge.cdn.test"] [2001:db8::1, 192.0.2.1]"#
        );
    }

    #[test]
    fn a_record_that_the_question_does_not_lead_to_counts_for_nothing() {
        let records = [
            ("own.test.", "192.0.2.1"),
            ("listed.test.", "192.0.2.2"),
            ("other.test.", "own.test."),
        ];
        assert_eq!(in_words(&answer("own.test.", &records)), r#"["own.test"] [192.0.2.1]"#);
    }

    #[test]
    fn aliases_that_go_in_a_circle_give_no_address() {
        let circle = answer("a.test.", &[("a.test.", "b.test."), ("b.test.", "a.test.")]);
        assert!(Resolved::of(&circle).unwrap().addresses.is_empty());
    }

    #[test]
    fn a_name_with_a_dot_or_markup_in_a_label_is_no_host() {
        for label in [&b"api.example"[..], b"<b>", b"a\nb"] {
            let name = Name::from_labels([label, b"test"]).unwrap();
            let mut answer = answer("a.test.", &[("a.test.", "192.0.2.1")]);
            answer.queries[0].name = name.clone();
            answer.answers[0].name = name;
            assert_eq!(in_words(&answer), "[] [192.0.2.1]");
        }
    }

    #[test]
    fn a_line_that_was_cut_short_is_not_read() {
        let pairs = Vec::from_iter(parse("192.0.2.1 a.test\nnonsense\n192.0.2.2 example.co"));
        assert_eq!(pairs, [(IpAddr::from([192, 0, 2, 1]), "a.test".parse().unwrap())]);
    }
}
