use super::*;

const PORT_8080: &[u8] = b"\x01\0\x02\x1f\x90";
const END: &[u8] = b"\x03\x09\0\0";

fn open(service: &str, is_for_other_address: bool, destination: Option<&str>) -> Frame<'static> {
    let open = Open { port: 8080, service: service.into(), is_for_other_address };
    Frame::Open(open, destination.map(|uid| uid.parse().unwrap()))
}

fn frame(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind, 9], &(body.len() as u16).to_be_bytes(), body].concat()
}

fn encode(version: Version, frame: &Frame<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.encode(version, 9, &mut bytes);
    bytes
}

/// Checks that `bytes` give `expected`, all for session 9, however they are split.
fn assert_decodes(version: Version, bytes: &[u8], expected: &[Received<'_>]) {
    for size in (1..=64).chain([bytes.len()]) {
        let mut decoder = Decoder::new(version);
        let mut found = Vec::new();
        for mut piece in bytes.chunks(size) {
            while let Some((session, received)) = decoder.next(&mut piece).unwrap() {
                assert_eq!(session, 9);
                found.push(received);
            }
            assert!(piece.is_empty());
        }
        assert_eq!(found, expected, "in pieces of {size}");
    }
}

#[test]
fn the_frames_of_an_open_session_have_the_same_bytes_in_both_versions() {
    for version in Version::ALL {
        let cases: [(Frame, &[u8]); _] = [
            (Frame::Reply(OpenReply::Accepted), b"\x01\x09\0\0"),
            (Frame::Reply(OpenReply::PortClosed), b"\x01\x09\0\x01"),
            (Frame::Reply(OpenReply::AppRefused), b"\x01\x09\0\x02"),
            (Frame::Reply(OpenReply::NotExported), b"\x01\x09\0\x03"),
            (Frame::Reply(OpenReply::Retired), b"\x01\x09\0\x04"),
            (Frame::Reply(OpenReply::WrongDestination), b"\x01\x09\0\x05"),
            (Frame::Reply(OpenReply::Unsupported), b"\x01\x09\0\x06"),
            (Frame::Data(b"x"), b"\x02\x09\0\x01x"),
            (Frame::End, END),
            (Frame::Close, b"\x04\x09\0\0"),
            (Frame::Credit(258), b"\x05\x09\x01\x02"),
            (Frame::Starved, b"\x06\x09\0\0"),
            (Frame::Surplus(7), b"\x07\x09\0\x07"),
        ];
        let mut all = Vec::new();
        for (frame, bytes) in &cases {
            assert_eq!(encode(version, frame), *bytes, "{frame:?}");
            all.extend_from_slice(bytes);
        }
        assert_decodes(version, &all, &cases.map(|(frame, _)| Received::Frame(frame)));
    }
}

#[test]
fn an_open_is_tagged_fields() {
    let bytes = b"\0\x09\0\x13\x01\0\x02\x1f\x90\x02\0\x02u1\x81\0\x03a/b\x82\0\0";
    let whole = open("a/b", true, Some("u1"));
    assert_eq!(encode(Version::V3, &whole), bytes);
    assert_decodes(Version::V3, bytes, &[Received::Frame(whole)]);
}

#[test]
fn an_open_of_version_2_has_only_the_port_and_the_service() {
    let bytes = b"\0\x09\0\x05\x1f\x90a/b";
    assert_eq!(encode(Version::V2, &open("a/b", true, Some("u1"))), bytes);
    assert_decodes(Version::V2, bytes, &[Received::Frame(open("a/b", false, None))]);
}

#[test]
fn an_unknown_optional_field_is_skipped() {
    let bytes = frame(kind::OPEN, &[b"\xf0\0\x03\x01\0\0", PORT_8080].concat());
    assert_decodes(Version::V3, &bytes, &[Received::Frame(open("", false, None))]);
}

#[test]
fn an_open_that_cannot_be_read_in_full_is_unsupported_and_the_next_frame_is_found() {
    let too_long = [&b"\xf0\x10\0"[..], &[0; MAX_OPEN_BYTES]].concat();
    let extras: [&[u8]; _] = [
        b"\x7f\0\0",
        PORT_8080,
        b"\x02\0\x01a\x02\0\x01a",
        b"\x02\0\0",
        b"\x02\0\x03a/b",
        b"\x81\0\x01\xff",
        b"\xf0\0\x02x",
        b"\xf0",
        &too_long,
    ];
    let with_port = extras.map(|extra| [PORT_8080, extra].concat());
    for fields in with_port.into_iter().chain([Vec::new(), b"\x01\0\x01\x50".to_vec()]) {
        let bytes = [&frame(kind::OPEN, &fields), END].concat();
        let expected = [Received::UnsupportedOpen, Received::Frame(Frame::End)];
        assert_decodes(Version::V3, &bytes, &expected);
    }
}

#[test]
fn an_unknown_optional_frame_is_skipped() {
    let bytes = [&frame(0xc0, END), &frame(0xff, b""), END].concat();
    assert_decodes(Version::V3, &bytes, &[Received::Frame(Frame::End)]);
}

#[test]
fn a_notice_is_one_optional_frame_whose_body_is_skipped() {
    let notices = [Notice::Ping, Notice::Pong, Notice::GoAway, Notice::Drain];
    for (kind, notice) in (0x80..).zip(notices) {
        assert_eq!(encode(Version::V3, &Frame::Notice(notice)), frame(kind, b""));
        let bytes = [&frame(kind, END), END].concat();
        let expected = [Frame::Notice(notice), Frame::End].map(Received::Frame);
        assert_decodes(Version::V3, &bytes, &expected);
    }
}

#[test]
fn an_unknown_critical_frame_is_reported_and_the_next_frame_is_found() {
    let bytes = [&frame(0x7f, END), END].concat();
    let expected = [Received::UnknownCriticalFrame, Received::Frame(Frame::End)];
    assert_decodes(Version::V3, &bytes, &expected);
}

#[test]
fn in_version_2_an_unknown_frame_is_a_protocol_error() {
    for kind in [8, 0x80] {
        assert!(Decoder::new(Version::V2).next(&mut &frame(kind, b"")[..]).is_err());
    }
}

#[test]
fn an_unknown_reply_is_a_refusal() {
    let refusal = Received::Frame(Frame::Reply(OpenReply::AppRefused));
    assert_decodes(Version::V3, b"\x01\x09\x01\0", &[refusal]);
}
