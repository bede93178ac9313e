//! The page at `/`, in headless Chromium.

use super::parameters::{STEERED, with_vector};
use super::*;

#[test]
fn a_user_logs_in_chats_moves_a_slider_and_sees_edits() {
    let mut work = with_vector();
    work.write("served/p.yaml", saying("<img src=x onerror=alert(1)>") + STEERED);
    work.write("served/reads.yaml", format!("{TINY}capture: {{x: {{layers: 0}}}}"));
    work.write("served/text.yaml", saying("plain"));
    work.set_env("TAPLINE_TOKEN", "sesame");
    let host = work.serve();
    assert_eq!([host.get("/").status, host.get("/page/main.js").status, host.get("/page/x").status], [200, 200, 401]);
    assert_eq!(host.send("GET", "/", &[("origin", "http://other.example")], "").status, 403);
    check_with(&work, &host, "page.py", &[]);
}
