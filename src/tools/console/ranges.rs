//! Sets of numbers, written short.

/// Ascending `numbers` as `2-40` or `2-98 in steps of 3`. Lines that went round-robin come in such steps.
pub fn ranges(mut numbers: &[u64]) -> String {
    let mut parts = Vec::new();
    while let [first, rest @ ..] = numbers {
        let step = rest.first().map_or(1, |second| second - first);
        let run = 1 + numbers.windows(2).take_while(|pair| pair[1] - pair[0] == step).count();
        let (part, taken) = match (step, run) {
            (1, 2..) => (format!("{first}-{}", numbers[run - 1]), run),
            (_, 6..) => (format!("{first}-{} in steps of {step}", numbers[run - 1]), run),
            _ => (first.to_string(), 1),
        };
        parts.push(part);
        numbers = &numbers[taken..];
    }
    parts.join(", ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn runs_and_even_steps_are_folded() {
        let numbers = [1, 3, 4, 5, 8, 11, 20, 23, 26, 29, 32, 35, 36];
        assert_eq!(super::ranges(&numbers), "1, 3-5, 8, 11, 20-35 in steps of 3, 36");
    }
}
