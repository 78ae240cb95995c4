"""What every suite uses: the contenders, the clock and the chart."""
