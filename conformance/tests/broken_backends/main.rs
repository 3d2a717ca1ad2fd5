//! Proof that the suite can fail: backends with one bug each, and the case that catches it.

mod backend;

use std::time::Duration;

use backend::Bug;
use tensorferry_conformance::{Outcome, Subject, cases};
use tensorferry_core::Options;

fn run(case: &str, bug: Option<Bug>) -> Outcome {
    let case = cases().find(|known| known.name() == case).expect("the suite has this case");
    let subject = pollster::block_on(Subject::new(backend::registry(bug), Options::new())).unwrap();
    let timeout = Duration::from_secs(if bug == Some(Bug::NeverFinishes) { 1 } else { 120 });
    case.run_blocking(&subject.kernels(backend::kernels()).timeout(timeout))
}

macro_rules! caught {
    ($($test:ident: $bug:ident by $case:literal,)*) => {$(
        #[test]
        fn $test() {
            assert_eq!(run($case, None), Outcome::Passed, "without the bug");
            let outcome = run($case, Some(Bug::$bug));
            println!("{outcome:?}");
            assert!(matches!(outcome, Outcome::Failed(_)), "{} misses it", $case);
        }
    )*};
}

caught! {
    a_skipped_wait: SkipsWaits by "kernels::order_between_streams_is_automatic",
    an_early_completion: FinishesEarly by "kernels::a_download_waits_for_a_slow_kernel",
    an_event_that_never_comes: NeverFinishes by "transfers::every_dtype_survives",
    a_launch_that_overtakes_its_event: LaunchesLate by "kernels::a_kernel_takes_tensors_and_scalars_and_is_compiled_once",
    a_swallowed_kernel_error: SwallowsKernelErrors by "kernels::a_wrong_argument_is_refused",
    a_swallowed_compile_error: SwallowsCompileErrors by "kernels::a_compile_error_has_the_compilers_message",
    a_dropped_upload_tail: DropsUploadTail by "directions::an_upload_leaves_exactly_its_bytes_on_the_device",
    a_dropped_download_tail: DropsDownloadTail by "directions::a_download_gives_exactly_the_bytes_on_the_device",
    errors_that_cancel_on_the_way_down: ReversesWordsBothWays by "directions::a_download_gives_what_kernels_alone_have_written",
    errors_that_cancel_on_the_way_up: ReversesWordsBothWays by "directions::a_kernel_sees_what_was_uploaded",
    an_offset_that_wraps: WrapsOffsets by "transfers::lengths_around_chunk_edges_are_exact",
    a_scatter_that_loses_a_piece: ScatterLosesPiece by "batches::any_mix_of_sizes_is_exact_in_a_fragmented_pool",
    a_gather_that_loses_a_piece: GatherLosesPiece by "batches::any_mix_of_sizes_is_exact_in_a_fragmented_pool",
    a_copy_that_overruns: CopiesWholeWords by "copies::rows_are_written_at_any_byte",
    a_copy_that_aligns_its_source: AlignsCopySource by "copies::rows_start_at_any_byte",
    a_fill_that_does_nothing: SkipsZeroing by "transfers::new_tensors_read_as_zeros",
    a_checksum_of_the_padding: SumsPadding by "checksums::it_is_the_standard_crc32c",
    a_peer_copy_that_does_nothing: SkipsPeerCopies by "across::a_tensor_is_copied_to_another_device",
    an_unpacking_that_does_nothing: SkipsUnpacking by "packing::every_bit_pattern_survives",
    swapped_scalars: SwapsScalars by "kernels::inputs_and_outputs_may_be_neighbours_or_repeat",
    overlapping_allocations: OverlapsRegions by "accounting::live_tensors_are_aligned_and_never_overlap",
    misaligned_allocations: MisalignsRegions by "accounting::live_tensors_are_aligned_and_never_overlap",
    dirty_unified_memory: LeavesUnifiedDirty by "unified::the_host_fills_a_kernel_runs_and_the_host_reads_with_no_copy",
    a_table_in_the_wrong_byte_order: WritesTablesBigEndian by "tuples::tables_are_read_back_and_buffers_gathered",
    more_free_memory_than_there_is: OverstatesFreeMemory by "accounting::a_device_describes_itself",
}

/// The bug is invisible to a round trip, which is why each direction has cases of its own.
#[test]
fn errors_that_cancel_pass_a_round_trip() {
    let round_trip = "transfers::thousands_of_small_uploads_are_exact";
    assert_eq!(run(round_trip, Some(Bug::ReversesWordsBothWays)), Outcome::Passed);
}
