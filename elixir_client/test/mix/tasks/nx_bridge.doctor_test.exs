defmodule Mix.Tasks.NxBridge.DoctorTest do
  use ExUnit.Case, async: true

  import ExUnit.CaptureIO

  alias Mix.Tasks.NxBridge.Doctor

  test "follows the path to every device" do
    output = capture_io(fn -> Doctor.run([]) end)
    assert output =~ "Nx #{Application.spec(:nx, :vsn)}"
    assert output =~ "8 × cpu"
    assert output =~ "all_reduce is right on a mesh of 8"
  end

  test "stops at the first step that fails" do
    output =
      capture_io(fn ->
        assert_raise Mix.Error, ~r/unknown client :nowhere/, fn ->
          Doctor.run(~w(--client nowhere))
        end
      end)

    refute output =~ "works"
  end

  test "refuses an unknown option" do
    assert_raise Mix.Error, ~r/got: --fast/, fn -> Doctor.run(["--fast"]) end
  end
end
